// Evidence for and against the call, over the marked tile. The server makes it when it is asked for.
const evidences = new Map();

async function fetchLeaning(address) {
  const response = await fetch(address).catch(() => null);
  if (response?.ok) return { image: `data:image/png;base64,${btoa(Array.from(new Uint8Array(await response.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""))}` };
  evidences.delete(address);
  return { error: (await response?.json().catch(() => null))?.error ?? "the viewer does not answer" };
}

async function showLeaning() {
  const [note, [words, scale], asked] = [byId("evidence"), byId("evidence").children, state.tile];
  byId("show-evidence").checked = Boolean(state.evidence);
  [note.hidden, scale.hidden] = [!state.evidence, true];
  words.textContent = markedBox() ? "Working it out. The first takes about half a minute." : "Choose one of the most telling tiles.";
  if (!state.evidence || !markedBox()) return;
  const [[left, top, right, bottom], name] = [markedBox(), tellingTiles[asked].dataset.model];
  const address = `evidence/${encodeURIComponent(name)}/${(left + right) >> 1}/${(top + bottom) >> 1}`;
  if (!evidences.has(address)) evidences.set(address, fetchLeaning(address));
  const { image, error } = await evidences.get(address);
  if (!state.evidence || state.tile !== asked) return;
  if (error) return (words.textContent = `No evidence can be shown: ${error}.`);
  words.textContent = `Blue is against, and orange for, ${slide.models.find((model) => model.name === name).called}:`;
  scale.hidden = false;
  scale.firstElementChild.style.background = `linear-gradient(to right, ${live.evidence.join(", white, ")})`;
  marked.eachLayer((layer) => layer.options.className === "evidence" && marked.removeLayer(layer));
  L.imageOverlay(image, boundsOf(markedBox()), { pane: "marks", className: "evidence" }).addTo(marked);
}

if (byId("show-evidence")) {
  byId("show-evidence").addEventListener("change", ({ target }) => show({ evidence: target.checked }));
  map.on("shown", showLeaning);
  show();
}
