// On paper, each heat map gets a figure of its own.
const PRINTED_PX = 1000;

function printedFigure(layer) {
  const scale = PRINTED_PX / Math.max(slideWidth, slideHeight);
  const size = { width: Math.ceil(slideWidth * scale), height: Math.ceil(slideHeight * scale) };
  const frameOn = (more) => ({ canvas: Object.assign(document.createElement("canvas"), size, more), x: 0, y: 0, scale });
  const [frame, colours] = [frameOn({ width: Math.max(size.width, 260), height: size.height + 50 }), frameOn()];
  const context = frame.canvas.getContext("2d");
  context.drawImage(byId("slide"), 0, 0, size.width, size.height);
  if (layer) paintHeat(layer, colours);
  context.globalAlpha = 0.6;
  context.drawImage(colours.canvas, 0, 0);
  context.globalAlpha = 1;
  if (layer?.model.leftOut) paintLeftOut(layer.model.leftOut, frame);
  Object.assign(context, { strokeStyle: COLOURS.tumor, lineWidth: 3, font: "26px sans-serif" });
  const { tumor, tumorFrom } = tumorOf(layer?.model);
  for (const ring of tumor) context.stroke(new Path2D(`M${ring.map(([y, x]) => `${x * scale} ${y * scale}`).join("L")}z`));
  const [length, words] = scaleBar(scale, 140);
  context.fillRect(0, size.height + 22, length, 8);
  context.fillText(words, length + 10, size.height + 35);
  const [figure, caption] = ["figure", "figcaption"].map((name) => document.createElement(name));
  const legend = legendOf(layer);
  legend.removeAttribute("id");
  caption.append(layer ? legend : "The slide.", layer?.model.refused ? " These scores gave no call." : "");
  caption.append(tumor.length ? ` Green: the tumour, ${tumorFrom}.` : "", layer?.model.leftOut ? " Orange: tiles left out." : "");
  figure.append(frame.canvas, caption);
  return figure;
}

const drawPrinted = () => byId("printed").replaceChildren(...[null, ...layers].map(printedFigure));
addEventListener("beforeprint", drawPrinted);
matchMedia("print").addEventListener("change", ({ matches }) => (matches ? drawPrinted() : map.invalidateSize()));
