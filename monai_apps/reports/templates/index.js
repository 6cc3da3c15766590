// Sorting and filtering, kept in the history so that Back finds the list as it was left.
const body = document.querySelector("tbody");
// A wild type's figure reads "4% for mutant", and must not be found by that word.
const searched = (row) => [...row.cells].flatMap((cell) => [...cell.childNodes]).filter((node) => node.className !== "figure");
const textOf = (row) => searched(row).map((node) => node.textContent).join(" ").toLowerCase();
const rows = [...body.rows].map((row) => ({ row, text: textOf(row), link: row.querySelector("a") }));
const [heads, groups] = ["th", "[data-column]"].map((selector) => [...document.querySelectorAll(selector)]);
const [filter, shown] = ["filter", "shown"].map((id) => document.getElementById(id));
const state = { words: "", groups: {}, column: null, sign: 1, ...history.state };
// The batch may have changed since, and a group that has no button could never be turned off.
const hasButton = ([column, group]) => groups.some(({ dataset }) => dataset.column === column && dataset.group === group);
state.groups = Object.fromEntries(Object.entries(state.groups).filter(hasButton));
const names = new Intl.Collator(undefined, { numeric: true });

function sort() {
  const key = ({ row }) => row.cells[state.column].dataset.order;
  const compare = state.column < 2 ? names.compare : (first, second) => first - second;
  const sorted = state.column === null ? rows : [...rows].sort((first, second) => state.sign * compare(key(first), key(second)));
  body.replaceChildren(...sorted.map(({ row }) => row));
  heads.forEach((head, column) => head.setAttribute("aria-sort", column !== state.column ? "none" : state.sign > 0 ? "ascending" : "descending"));
}

function show(change = {}) {
  // Writing the history as the page appears could land on the entry that a quick Forward is going to.
  if (Object.keys(change).length) history.replaceState(Object.assign(state, change), "");
  const [words, wanted] = [state.words.toLowerCase().split(/\s+/), Object.entries(state.groups).filter(([, group]) => group)];
  for (const { row, text } of rows) {
    row.hidden = !words.every((word) => text.includes(word)) || wanted.some(([column, group]) => row.cells[column].dataset.group !== group);
  }
  groups.forEach((button) => button.setAttribute("aria-pressed", state.groups[button.dataset.column] === button.dataset.group));
  if (filter.value !== state.words) filter.value = state.words;
  const filters = [...wanted.map(([column, group]) => `${heads[column].textContent}: ${group}`), state.words.trim()].filter(Boolean);
  const count = `${rows.filter(({ row }) => !row.hidden).length} of ${rows.length} shown`;
  const hint = Object.assign(document.createElement("span"), { className: "screen", textContent: " A count filters, and a heading sorts." });
  shown.replaceChildren(filters.length ? `${count}, filtered by ${filters.join("; ")}.` : `${count}.`, hint);
}

filter.addEventListener("input", () => show({ words: filter.value }));
for (const button of groups) {
  const { column, group } = button.dataset;
  button.addEventListener("click", () => show({ groups: { ...state.groups, [column]: state.groups[column] === group ? null : group } }));
}
heads.forEach((head, column) =>
  head.addEventListener("click", () => {
    show({ column, sign: state.column === column ? -state.sign : 1 });
    sort();
  }),
);
addEventListener("pageshow", () => show());
if (state.column !== null) sort();
show();

// A report asks here for its neighbour. Past either end, the list itself is shown.
const [, way, name] = location.hash.match(/^#(previous|next)=(.*)/) ?? [];
const linked = rows.filter(({ link }) => link);
const place = linked.findIndex(({ link }) => link.getAttribute("href").startsWith(`${name}/`));
const neighbour = place >= 0 && linked[place + (way === "next" ? 1 : -1)];
if (neighbour) location.replace(neighbour.link.href);
