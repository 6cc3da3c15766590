// What the viewer's server adds: the scan's own pixels, and its nuclei.
const NUCLEI_FROM_MPP = 1.5;
const squares = { tileSize: live.square, maxNativeZoom: 0, bounds: whole };
const pixels = L.tileLayer("pixels/{z}/{x}/{y}", { ...squares, pane: "pixels", minZoom: live.coarsest, maxZoom: 20, updateWhenZooming: false });
pixels.on("tileerror", () => (byId("status").textContent = "Part of the slide could not be read, and shows the coarse overview. Reload the page."));
pixels.addTo(map);

if (live.nuclei) {
  const nuclei = new Painted({
    bounds: whole,
    pane: "marks",
    minZoom: Math.min(0, Math.ceil(Math.log2(slide.mpp / NUCLEI_FROM_MPP))),
    updateWhenZooming: false,
    async paint({ canvas, x, y, scale }, [zoom]) {
      // Past the scan's own resolution, the outlines are those of the square that holds this one.
      const [own, side] = [Math.min(zoom, 0), live.square * 2 ** -Math.min(zoom, 0)];
      const response = await fetch(`nuclei/${own}/${Math.floor(x / side)}/${Math.floor(y / side)}`);
      const context = Object.assign(canvas.getContext("2d"), { strokeStyle: COLOURS.nuclei, lineWidth: 1.5 });
      for (const ring of response.ok ? await response.json() : []) {
        context.stroke(new Path2D(`M${ring.map((value, place) => (value - (place % 2 ? y : x)) * scale).join(" ")}z`));
      }
    },
  });
  optional.nuclei = [nuclei, byId("show-nuclei")];
  byId("show-nuclei").addEventListener("change", ({ target }) => show({ nuclei: target.checked }));
  show();
}
