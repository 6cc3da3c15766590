// Correcting the tumour. The server joins the strokes to it, so that what is shown is what will be saved.
const HOW = "Drag round the area, or click its corners and press Enter. Space sets a corner at the cross.";
const DRAG_PX = 6;
const viewer = byId("viewer");
const strokes = [];
let [tool, corners, pressed, busy, model] = [null, [], null, false, null];
isRedrawn = () => strokes.length > 0;
const trace = L.polyline([], { color: COLOURS.mark, weight: 2, dashArray: "6 4", interactive: false }).addTo(map);
const say = (words) => (byId("status").textContent = words);

async function ask(address, body) {
  const headers = { "Content-Type": "application/json", "X-Melapath-Token": live.token };
  const sent = body && { method: "POST", headers, body: JSON.stringify({ version: live.version, model, ...body }) };
  const response = await fetch(address, sent).catch(() => null);
  if (!response) throw new Error("The viewer has stopped. Start it again, and open the address that it prints.");
  if (response.status === 403) throw new Error("The viewer has been started again. Open the address that it has printed.");
  const answer = await response.json().catch(() => ({ error: `The viewer could not do that (${response.status})` }));
  if (answer.error) throw new Error(`${answer.error[0].toUpperCase()}${answer.error.slice(1).replace(/\.?$/, ".")}`);
  return answer;
}

function showTools() {
  for (const name of ["add", "cut"]) byId(name).setAttribute("aria-pressed", tool === name);
  for (const button of document.querySelectorAll("#drawing button, #again")) button.disabled = busy;
  byId("undo").disabled = busy || !(strokes.length || corners.length);
  byId("save").disabled = busy || !(strokes.length || corners.length > 2);
  byId("sight").hidden = !tool;
  viewer.classList.toggle("drawing", Boolean(tool));
  for (const handler of [map.dragging, map.doubleClickZoom]) tool ? handler.disable() : handler.enable();
  trace.setLatLngs(corners.length === 1 ? [corners[0], corners[0]] : corners);
}

async function preview() {
  const sent = JSON.stringify(strokes);
  showTools();
  try {
    const { tumor, mm2 } = await ask("preview", { strokes });
    if (sent !== JSON.stringify(strokes)) return;
    outline.setLatLngs(tumor);
    say(`The tumour is ${mm2.toFixed(2)} mm²${strokes.length ? ", not yet saved" : ""}.`);
  } catch (error) {
    say(error.message);
  }
}

function finish() {
  const points = corners.map(({ lng, lat }) => [lng, lat].map((value) => Math.round(10 * value) / 10));
  corners = [];
  if (points.length < 3) return showTools();
  if (!strokes.length) model = shownLayer()?.model.name;
  strokes.push({ cut: tool === "cut", points });
  preview();
}

function choose(name) {
  finish();
  tool = tool === name ? null : name;
  say(tool ? HOW : "");
  show({ tumor: true });
  showTools();
  viewer.focus({ preventScroll: true });
}

viewer.addEventListener("pointerdown", (event) => {
  if (!tool || event.button || event.target.closest(".leaflet-control")) return;
  if (!event.isPrimary) {
    // A second finger pinches, and what the first has drawn goes.
    if (pressed) corners.length = pressed.from;
    pressed = null;
    return showTools();
  }
  pressed = { x: event.clientX, y: event.clientY, from: corners.length, dragged: false };
  viewer.setPointerCapture(event.pointerId);
  const place = map.mouseEventToContainerPoint(event);
  // A click on the first corner, or again on the last, ends the area.
  const ends = [corners[0], corners.at(-1)].filter(Boolean).map((corner) => map.latLngToContainerPoint(corner));
  pressed.ends = corners.length > 2 && ends.some((end) => end.distanceTo(place) < 2 * DRAG_PX);
  if (!pressed.ends) corners.push(map.containerPointToLatLng(place));
  showTools();
});
viewer.addEventListener("pointermove", (event) => {
  if (!pressed) return;
  pressed.dragged ||= Math.hypot(event.clientX - pressed.x, event.clientY - pressed.y) > DRAG_PX;
  // One corner before a drag was a stray click.
  if (pressed.dragged && pressed.from === 1) [corners, pressed.from] = [corners.slice(1), 0];
  if (pressed.dragged) corners.push(map.mouseEventToLatLng(event));
  trace.setLatLngs(corners);
});
viewer.addEventListener("pointerup", () => {
  if (pressed?.ends || (pressed?.dragged && !pressed.from)) finish();
  pressed = null;
});
viewer.addEventListener("keydown", (event) => {
  if (!tool || ![" ", "Enter", "Escape"].includes(event.key) || event.target !== viewer) return;
  event.preventDefault();
  if (event.key === "Enter") return finish();
  corners = event.key === " " ? [...corners, map.getCenter()] : [];
  showTools();
});

async function untilScored() {
  while ((await ask("scoring")).running) {
    say("Scoring with the new tumour. A large slide takes some minutes.");
    await new Promise((resume) => setTimeout(resume, 300));
  }
}

async function send(body) {
  [busy, tool] = [true, null];
  showTools();
  say("Saving.");
  try {
    await ask("tumor", body);
  } catch (error) {
    busy = false;
    showTools();
    return say(error.message);
  }
  [strokes.length, corners] = [0, []];
  reloadWhenScored(body.restore ? "The drawing is withdrawn." : "Saved.");
}

async function reloadWhenScored(words) {
  const trouble = await untilScored().catch((error) => error.message);
  // The telling tiles will be others.
  history.replaceState({ ...history.state, tile: null, said: trouble ?? words }, "");
  location.reload();
}

for (const name of ["add", "cut"]) byId(name).addEventListener("click", () => choose(name));
byId("undo").addEventListener("click", () => {
  corners.length ? corners.pop() : strokes.pop();
  preview();
});
byId("save").addEventListener("click", () => {
  finish();
  send({ strokes });
});
byId("again")?.addEventListener("click", () => send({ strokes }));
byId("restore")?.addEventListener("click", () => confirm("Withdraw the drawing? Its file is kept.") && send({ restore: true }));
addEventListener("beforeunload", (event) => (strokes.length || corners.length > 1) && event.preventDefault());
say(state.said ?? "");
show({ said: null });
if (live.scoring) {
  busy = true;
  showTools();
  reloadWhenScored("Saved.");
}
