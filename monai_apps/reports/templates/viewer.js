const [viewer, stage, scale] = ["viewer", "stage", "scale"].map((id) => document.getElementById(id));
const MAX_ZOOM = 16;
// The view's top left corner is kept as a share of the slide, so that it survives resizing and printing.
let zoom = 1, left = 0, top_ = 0;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function draw() {
  [left, top_] = [left, top_].map((edge) => clamp(edge, 0, 1 - 1 / zoom));
  stage.style.transform = `scale(${zoom}) translate(${-100 * left}%, ${-100 * top_}%)`;
  const across = viewer.dataset.microns / zoom;
  const power = 10 ** Math.floor(Math.log10(across / 4));
  const microns = [5, 2, 1].map((step) => step * power).find((length) => length <= across / 4);
  scale.style.width = `${(100 * microns) / across}%`;
  scale.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
}

function zoomBy(factor, x = 0.5, y = 0.5) {
  const next = clamp(zoom * factor, 1, MAX_ZOOM);
  left += x / zoom - x / next;
  top_ += y / zoom - y / next;
  zoom = next;
  draw();
}

viewer.addEventListener("wheel", (event) => {
  event.preventDefault();
  const box = viewer.getBoundingClientRect();
  zoomBy(event.deltaY < 0 ? 1.25 : 0.8, (event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height);
});
viewer.addEventListener("pointerdown", (event) => viewer.setPointerCapture(event.pointerId));
viewer.addEventListener("pointermove", (event) => {
  if (!viewer.hasPointerCapture(event.pointerId)) return;
  left -= event.movementX / viewer.clientWidth / zoom;
  top_ -= event.movementY / viewer.clientHeight / zoom;
  draw();
});
for (const button of document.querySelectorAll("[data-zoom]")) {
  button.addEventListener("click", () => zoomBy(Number(button.dataset.zoom)));
}
for (const tile of document.querySelectorAll("[data-x]")) {
  tile.addEventListener("click", () => {
    zoom = 6;
    [left, top_] = [tile.dataset.x, tile.dataset.y].map((centre) => centre - 0.5 / zoom);
    draw();
    viewer.scrollIntoView({ block: "center" });
  });
}
document.getElementById("fade")?.addEventListener("input", (event) => {
  stage.style.setProperty("--opacity", event.target.value / 100);
});
document.getElementById("layer")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll(".layer").forEach((layer, number) => (layer.hidden = number !== target.selectedIndex));
  document.getElementById("legend").textContent = target.value;
});
draw();
