"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
// Only this much is put on the page at a time, so a large matrix stays quick.
const CELLS_A_PAGE = 2500;
const CAUSES_A_PAGE = 50;
const WORDED_COLUMNS = 8;
const MARKS = {
  pass: ["✓", "pass"],
  partial: ["(✓)", "partial"],
  warning: ["✓!", "warning"],
  fail: ["✕", "fail"],
  expected: ["(✕)", "expected"],
  unsupported: ["–", "unsupported"],
  untested: ["?", "untested"],
  error: ["‼", "error"],
};

const findings = new Map(data.findings.map((finding) => [finding.id, { ...finding, cells: [] }]));
const cells = new Map();
for (const row of data.rows) {
  for (const cell of row.cells) {
    cell.row = row;
    cells.set(cell.id, cell);
    for (const id of cell.findings) findings.get(id).cells.push(cell);
  }
}

// Strings among the children become text nodes, never markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const linkTo = (kind, id) => `#${new URLSearchParams({ [kind]: id })}`;
const plural = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;

function lookOf(cell) {
  if (cell.expected) return "expected";
  if (cell.partial) return "partial";
  const warns = cell.findings.some((id) => findings.get(id).severity === "warning");
  return cell.status === "pass" && warns ? "warning" : cell.status;
}

const badge = (look, text) => make("span", { className: `badge ${look}` }, text);

// The grid

function cellElement(cell) {
  if (!cell) return make("td", { className: "cell" });
  const look = lookOf(cell);
  const [mark, word] = MARKS[look];
  const label = `${cell.row.name}, ${cell.row.check}, vLLM ${cell.vllm}: ${word}`;
  const properties = { href: linkTo("cell", cell.id), className: look, tabIndex: -1, ariaLabel: label, title: label };
  return make("td", { className: "cell" }, make("a", properties, mark, make("span", { className: "word" }, ` ${word}`)));
}

function rowElement(row) {
  const byRelease = new Map(row.cells.map((cell) => [cell.vllm, cell]));
  return make(
    "tr",
    {},
    make("th", { scope: "row" }, row.name),
    make("td", { className: "faint" }, row.check),
    make("td", { className: "ranges", title: row.ranges.join("\n") }, row.ranges.map((text) => make("div", {}, text))),
    data.releases.map((release) => cellElement(byRelease.get(release))),
  );
}

function isShown(row) {
  const [name, check, status] = ["name", "check", "status"].map((id) => byId(id).value);
  return (
    row.name.toLowerCase().includes(name.trim().toLowerCase()) &&
    (!check || row.check === check) &&
    (!status || row.cells.some((cell) => cell.status === status)) &&
    (!byId("differ").checked || row.cells.some((cell) => cell.status !== row.cells[0].status))
  );
}

function fill(parent, button, items, step, elementOf) {
  parent.replaceChildren();
  button.onclick = () => {
    const shown = parent.children.length;
    parent.append(...items.slice(shown, shown + step).map(elementOf));
    const left = items.length - parent.children.length;
    button.hidden = left === 0;
    button.textContent = `Show more (${left.toLocaleString("en")} left)`;
  };
  button.onclick();
}

function applyFilters() {
  const rows = data.rows.filter(isShown);
  const body = byId("grid").tBodies[0];
  fill(body, byId("more-rows"), rows, Math.ceil(CELLS_A_PAGE / (data.releases.length + 3)), rowElement);
  body.querySelector("a")?.setAttribute("tabindex", "0");
  byId("count").textContent = `${rows.length.toLocaleString("en")} of ${plural(data.rows.length, "row")}`;
  const shown = new Set(rows);
  const causes = [...findings.values()].filter(
    (finding) => finding.severity !== "note" && finding.cells.some((cell) => shown.has(cell.row)),
  );
  fill(byId("causes"), byId("more-causes"), causes, CAUSES_A_PAGE, causeElement);
  if (!causes.length) byId("causes").append(make("p", { className: "faint" }, "No errors or warnings in these rows."));
}

// The grid is one stop for Tab, and the arrow keys move within it.
function moveFocus(event) {
  const [down, right] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
  const start = event.target.closest("td");
  if (down === undefined || !start || event.altKey) return;
  event.preventDefault();
  const rows = byId("grid").tBodies[0].rows;
  let [row, column] = [start.parentElement.sectionRowIndex, start.cellIndex];
  for (;;) {
    [row, column] = [row + down, column + right];
    if (row === rows.length && !byId("more-rows").hidden) byId("more-rows").onclick();
    const place = rows[row]?.cells[column];
    if (!place) return;
    if (place.querySelector("a")) return place.querySelector("a").focus();
  }
}

function keepTabStop(event) {
  byId("grid").querySelector("a[tabindex='0']")?.setAttribute("tabindex", "-1");
  event.target.tabIndex = 0;
}

// Findings

function titleOf(finding) {
  const look = finding.severity === "error" ? "fail" : finding.severity;
  return [badge(look, finding.severity), finding.message];
}

function causeElement(finding) {
  const rows = [...new Set(finding.cells.map((cell) => cell.row.name))];
  const where = rows.slice(0, 3).join("; ") + (rows.length > 3 ? `; and ${rows.length - 3} more` : "");
  return make(
    "article",
    { className: "cause" },
    make("h3", {}, titleOf(finding)),
    finding.error && make("p", {}, make("code", {}, finding.error)),
    make("p", { className: "faint" }, `${finding.code} · layer ${finding.layer} · vLLM ${finding.releases} · ${where}`),
    finding.fix && make("p", {}, make("strong", {}, finding.fix.verified ? "Verified fix: " : "Untried fix: "), finding.fix.summary),
    make("a", { href: linkTo("finding", finding.id) }, "Evidence and reproduction"),
  );
}

function copyButton(text, label = "Copy") {
  const button = make("button", { type: "button", ariaLive: "polite" }, label);
  button.onclick = async () => {
    const outcome = navigator.clipboard?.writeText(text) ?? Promise.reject();
    button.textContent = await outcome.then(() => "Copied", () => "Select the text to copy it");
    setTimeout(() => (button.textContent = label), 2000);
  };
  return button;
}

const block = (text, ...content) =>
  text && make("div", { className: "block" }, make("pre", { tabIndex: 0 }, content.length ? content : text), copyButton(text));

const section = (title, ...content) => (content.flat().some(Boolean) ? [make("h4", {}, title), ...content.flat()] : []);

const folded = (title, text) => text && make("details", {}, make("summary", {}, title), block(text));

const scriptParts = (script) => (script ? [block(script.command), folded("The script", script.text)] : []);

function diffBlock(diff) {
  const lineOf = (line) => make("span", { className: { "+": "added", "-": "removed" }[line[0]] ?? "" }, `${line}\n`);
  return diff && block(diff, ...diff.split("\n").map(lineOf));
}

function factList(facts) {
  const entries = Object.entries(facts).filter(([, text]) => text);
  return make("dl", {}, entries.flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]));
}

function fixParts(fix) {
  if (!fix) return [];
  return section(
    fix.verified ? "Verified fix" : "Untried fix",
    make("p", {}, fix.summary),
    [fix.install, fix.python, fix.serve].map((text) => block(text)),
    scriptParts(fix.script),
  );
}

function findingElement(finding) {
  return make(
    "article",
    { className: "cause" },
    make("h3", {}, titleOf(finding)),
    factList({ Code: finding.code, Layer: finding.layer, vLLM: finding.releases, At: finding.place }),
    section("Error", block(finding.error), folded("Traceback", finding.frames)),
    section("Smallest input", block(finding.input)),
    section("The model writes", block(finding.written)),
    section("The client gets", block(finding.reply)),
    section("Prompt, against the base's", diffBlock(finding.diff)),
    fixParts(finding.fix),
    section("Reproduction, from the results folder", scriptParts(finding.repro)),
  );
}

// The panel follows the address, so whatever is open has a link.

function panelFor(wanted) {
  const [cell, finding] = [cells.get(wanted.get("cell")), findings.get(wanted.get("finding"))];
  if (finding) {
    const links = finding.cells.slice(0, 200).map((c) => make("li", {}, make("a", { href: linkTo("cell", c.id) }, c.id)));
    const list = make("details", {}, make("summary", {}, `In ${plural(finding.cells.length, "cell")}`), make("ul", {}, links));
    return [finding.code, findingElement(finding), list];
  }
  if (!cell) return null;
  const status = cell.partial ? `pass (${cell.partial})` : cell.status;
  return [
    `${cell.row.name}: ${cell.row.check} on vLLM ${cell.vllm}`,
    make("p", {}, badge(lookOf(cell), `${MARKS[lookOf(cell)][0]} ${status}`), cell.reason),
    factList(cell.facts),
    make("div", {}, fixParts(cell.fix)),
    ...cell.findings.map((id) => findingElement(findings.get(id))),
  ];
}

function followAddress() {
  const panel = byId("panel");
  const [title, ...content] = panelFor(new URLSearchParams(location.hash.slice(1))) ?? [];
  if (title === undefined) return panel.close();
  const close = make("button", { type: "button", autofocus: true, onclick: () => panel.close() }, "Close");
  const heading = make("h2", { id: "panel-title" }, title);
  panel.replaceChildren(make("header", {}, heading, copyButton(location.href, "Copy link"), close), ...content);
  if (!panel.open) panel.showModal();
  close.focus();
}

function start() {
  byId("answer").append(
    ...data.problems.map((text) => make("p", { className: "problem" }, text)),
    ...data.answers.map((text) => make("p", {}, make("strong", {}, text))),
    make("p", {}, `${data.tally || "No cells"}.`),
  );
  const grid = byId("grid");
  grid.classList.toggle("dense", data.releases.length > WORDED_COLUMNS);
  const headings = ["Combination", "Check", "vLLM releases tried"].map((text) => make("th", { scope: "col" }, text));
  const releases = data.releases.map((text) => make("th", { scope: "col", className: "release" }, make("span", {}, text)));
  grid.tHead.append(make("tr", {}, headings, releases));
  const all = [...cells.values()];
  const present = { check: data.rows.map((row) => row.check), status: all.map((cell) => cell.status) };
  for (const [id, values] of Object.entries(present)) {
    byId(id).append(...[...new Set(values)].sort().map((value) => make("option", { value }, value)));
  }
  const looks = new Set(all.map(lookOf));
  const meanings = { partial: "partial pass", warning: "pass with a warning", expected: "expected failure", error: "error in the harness" };
  for (const [look, [mark, word]] of Object.entries(MARKS)) {
    if (looks.has(look)) byId("legend").append(badge(look, mark), `${meanings[look] ?? word}\u2003`);
  }
  byId("legend").append("Arrow keys move between cells, and Enter opens one.");
  byId("pins").append(make("ul", {}, data.pins.map((text) => make("li", {}, text))));
  byId("pins").hidden = !data.pins.length;
  byId("filters").oninput = applyFilters;
  byId("filters").onsubmit = (event) => event.preventDefault();
  grid.addEventListener("keydown", moveFocus);
  grid.addEventListener("focusin", keepTabStop);
  byId("panel").onclose = () => byId("panel").open || history.replaceState(null, "", location.href.split("#")[0]);
  addEventListener("hashchange", followAddress);
  applyFilters();
  followAddress();
}

start();
