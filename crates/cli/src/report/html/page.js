// Fills the page from its data.

const data = JSON.parse(byId("data").textContent);
const ROWS_AT_FIRST = 8;
const KINDS = {
  growth: ["Growth", "alarm"],
  growth_outside: ["Growth", "alarm"],
  failure: ["Failure", "alarm"],
  spill: ["Spill", "warning"],
  peak: ["Peak"],
  between_marks: ["Marks"],
  survivors: ["Survivors"],
  work_space: ["Work space"],
  churn: ["Churn", "warning"],
  recovered: ["Recovered", "warning"],
  compaction: ["Compaction"],
  outside: ["Outside"],
};
let shown = null;

const codeBetweenBackticks = (part, index) => (index % 2 ? element("code", {}, part) : part);

function findingItem({ kind, text, advice, place, view }) {
  const [tag, className = ""] = KINDS[kind];
  const onclick = () => {
    showView(view);
    byId("view").scrollIntoView();
  };
  const body = element(
    "div",
    {},
    element("p", {}, text),
    advice && element("p", { className: "hint" }, ...advice.split("`").map(codeBetweenBackticks)),
    place && element("button", { onclick, disabled: view == null }, place),
  );
  return element("li", { className }, element("span", { className: "tag" }, tag), body);
}

function tablePanel({ title, columns, figures, rows, rest }) {
  const row = (tag, cells, hidden) => {
    const cell = (text, column) => element(tag, { className: column < figures ? "figure" : "" }, text);
    return element("tr", { hidden }, ...cells.map(cell));
  };
  const body = rows.map((cells, index) => row("td", cells, index >= ROWS_AT_FIRST));
  const isLong = rows.length > ROWS_AT_FIRST;
  const note = element("p", { className: "hint", hidden: isLong }, rest);
  const onclick = ({ target }) => {
    [...body, note].forEach((it) => (it.hidden = false));
    target.remove();
  };
  return element(
    "section",
    { className: "panel" },
    element("h3", {}, title),
    element("table", {}, row("th", columns, false), ...body),
    note,
    isLong ? element("button", { onclick }, `Show ${rows.length - ROWS_AT_FIRST} more`) : null,
  );
}

function showView(index) {
  const view = data.views[index];
  const tile = ([name, figure]) =>
    element("div", { className: "panel" }, element("dt", {}, name), element("dd", {}, figure));
  byId("view").hidden = false;
  byId("views").selectedIndex = index;
  byId("view-name").textContent = data.views.length > 1 ? "Card" : view.name;
  byId("tiles").replaceChildren(...view.tiles.map(tile));
  byId("tables").replaceChildren(...view.tables.map(tablePanel));
  byId("thinning").textContent = view.thinning;
  shown?.plot.destroy();
  shown = { index, plot: drawTimeline(view) };
  byId("peak").hidden = !view.peakBytes;
  if (view.peakBytes) drawFlame(view);
}

document.title = `ebbtide report: ${data.command}`;
byId("command").textContent = data.command;
byId("findings").append(...data.findings.map(findingItem));
if (!data.findings.length) byId("findings").append(element("li", {}, "No GPU memory was allocated."));
for (const [path, outline] of data.files) {
  byId("files").append(element("li", {}, element("code", {}, path), element("span", { className: "hint" }, outline)));
}

if (data.views.length) {
  const choices = data.views.map(({ name }) => new Option(name));
  const leftOut = element("option", { disabled: true }, `and ${data.viewsLeftOut} with lower peaks`);
  byId("views").append(...choices, ...(data.viewsLeftOut ? [leftOut] : []));
  byId("views").hidden = data.views.length === 1;
  byId("views").onchange = ({ target }) => showView(target.selectedIndex);
  byId("inner").onchange = () => drawFlame(data.views[shown.index]);
  showView(data.findings[0]?.view ?? 0);
  // The plot is a canvas, so it follows neither the theme nor the width by itself.
  matchMedia("(prefers-color-scheme: dark)").onchange = () => showView(shown.index);
  const fit = () => shown.plot.setSize({ width: byId("timeline").clientWidth, height: TIMELINE_HEIGHT });
  addEventListener("resize", fit);
  fit();
}
