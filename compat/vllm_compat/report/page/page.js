// The report. Only this much is put on the page at a time.
const CELLS_A_PAGE = 2500;
const CAUSES_A_PAGE = 50;
const WORDED_COLUMNS = 8;
const NO_VERDICT = "no verdict";
const LOOKS = {
  pass: ["✓", "pass", "Everything that applies was checked, and held."],
  partial: ["(✓)", "partial", "What was checked held, and something else that applies was not checked."],
  warning: ["✓!", "warning", "It passed, with something that you should read."],
  fail: ["✕", "fail", "It crashes, or gives a wrong result."],
  expected: ["(✕)", "expected", "It does not work, as the matrix file says that it would not."],
  unsupported: ["–", "unsupported", "The release does not offer this, and says so."],
  untested: ["?", "untested", "It could not be checked here, so it may or may not work."],
  error: ["‼", "error", "vllm-compat itself could not finish, so it may or may not work."],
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

const linkTo = (kind, id) => address({ cell: "", finding: "", [kind]: id });
const hasVerdict = (cell) => ["pass", "fail"].includes(cell.status);

function lookOf(cell) {
  if (cell.expected) return "expected";
  if (cell.partial) return "partial";
  const warns = cell.findings.some((id) => findings.get(id).severity === "warning");
  return cell.status === "pass" && warns ? "warning" : cell.status;
}

// The grid

function rowElement(row, releases) {
  const byRelease = new Map(row.cells.map((cell) => [cell.vllm, cell]));
  const linkOf = (cell) =>
    cell && cellLink(lookOf(cell), LOOKS[lookOf(cell)], cell.vllm, `${row.name}, ${row.check}, vLLM `, linkTo("cell", cell.id));
  return make(
    "tr",
    {},
    make("th", { scope: "row" }, row.name),
    make("td", { className: "faint" }, row.check),
    make("td", { className: "ranges" }, row.ranges.map((text) => make("div", {}, text))),
    releases.map((release) => make("td", { className: "cell" }, linkOf(byRelease.get(release)))),
  );
}

const statusesOf = (cell) => [cell.status, lookOf(cell), ...(hasVerdict(cell) ? [] : [NO_VERDICT])];

function drawView({ q, check, status, on, differ }) {
  const matches = (cell) => (!on || cell.vllm === on) && (!status || statusesOf(cell).includes(status));
  const rows = data.rows.filter(
    (row) =>
      row.name.toLowerCase().includes(q.trim().toLowerCase()) &&
      (!check || row.check === check) &&
      row.cells.some(matches) &&
      (!differ || row.cells.some((cell) => cell.status !== row.cells[0].status)),
  );
  const releases = on ? [on] : data.releases;
  byId("grid").classList.toggle("dense", releases.length > WORDED_COLUMNS);
  drawColumns(["Combination", "Check", "vLLM releases tried"], releases);
  drawRows(rows, Math.ceil(CELLS_A_PAGE / (releases.length + 3)), (row) => rowElement(row, releases));
  byId("count").textContent = `${rows.length.toLocaleString("en")} of ${plural(data.rows.length, "row")}`;

  const shown = new Set(rows.flatMap((row) => row.cells.filter(matches)));
  const causes = [...findings.values()].filter((one) => one.severity !== "note" && one.cells.some((cell) => shown.has(cell)));
  fill(byId("causes"), byId("more-causes"), causes, CAUSES_A_PAGE, causeElement);
  if (!causes.length) byId("causes").append(faint("No errors or warnings in these cells."));
  const reasons = new Map();
  for (const cell of [...shown].filter((one) => !hasVerdict(one))) {
    const key = cell.status + cell.reason;
    reasons.get(key)?.push(cell) ?? reasons.set(key, [cell]);
  }
  fill(byId("reasons"), byId("more-reasons"), [...reasons.values()], CAUSES_A_PAGE, reasonElement);
  byId("unjudged").hidden = !reasons.size;
  byId("terms").replaceChildren(termsIn(byId("causes"), byId("reasons")));
}

function someOf(names) {
  const distinct = [...new Set(names)];
  return distinct.slice(0, 3).join("; ") + (distinct.length > 3 ? `; and ${distinct.length - 3} more` : "");
}

function reasonElement(alike) {
  const [{ status, reason }] = alike;
  const where = `${someOf(alike.map((cell) => cell.row.name))} · vLLM ${someOf(alike.map((cell) => cell.vllm))}`;
  return make("article", { className: "cause" }, make("p", {}, badge(status, status), reason), faint(where));
}

// Findings

function titleOf(finding) {
  const look = finding.severity === "error" ? "fail" : finding.severity;
  return [badge(look, finding.severity), finding.message];
}

function causeElement(finding) {
  const where = someOf(finding.cells.map((cell) => cell.row.name));
  return make(
    "article",
    { className: "cause" },
    make("h3", {}, titleOf(finding)),
    finding.error && make("p", {}, make("code", {}, finding.error)),
    faint(`${finding.code} · layer ${finding.layer} · vLLM ${finding.releases} · ${where}`),
    finding.fix && make("p", {}, make("strong", {}, finding.fix.verified ? "Verified fix: " : "Untried fix: "), finding.fix.summary),
    make("a", { href: linkTo("finding", finding.id) }, "Evidence and reproduction"),
  );
}

const section = (title, ...content) => (content.flat().some(Boolean) ? [make("h4", {}, title), ...content.flat()] : []);

const folded = (title, text) => text && make("details", {}, make("summary", {}, title), block(text));

// A script by itself, or an archive of one with the model's files.
function scriptParts(offer) {
  if (!offer) return [];
  if (!offer.parts) return [make("p", {}, "It is not in this page. Run it in the results folder:"), block(offer.command)];
  const text = () => offer.parts.map((number) => data.parts[number]).join("");
  const download = make("button", { type: "button" }, `Download ${offer.name}`);
  download.onclick = () => {
    const content = offer.isArchive ? Uint8Array.from(atob(text()), (letter) => letter.charCodeAt(0)) : text();
    make("a", { href: URL.createObjectURL(new Blob([content])), download: offer.name }).click();
  };
  const buttons = make("div", { className: "offer" }, download, !offer.isArchive && copyButton(text, "Copy the script"));
  // It may be long, so it is laid out only once it is opened.
  const script = make("details", {}, make("summary", {}, "The script"));
  script.addEventListener("toggle", () => script.append(make("pre", { tabIndex: 0 }, text())), { once: true });
  return [buttons, block(offer.command), !offer.isArchive && script];
}

function diffBlock(diff) {
  const lineOf = (line) => make("span", { className: { "+": "added", "-": "removed" }[line[0]] ?? "" }, `${line}\n`);
  return diff && block(diff, ...diff.split("\n").map(lineOf));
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
    factList(Object.entries({ Code: finding.code, Layer: finding.layer, vLLM: finding.releases, At: finding.place })),
    section("Error", block(finding.error), folded("Traceback", finding.frames)),
    section("Smallest input", block(finding.input)),
    section("The model writes", block(finding.written)),
    section("The client gets", block(finding.reply)),
    section("Prompt, against the base's", diffBlock(finding.diff)),
    fixParts(finding.fix),
    section("Reproduction", scriptParts(finding.repro)),
  );
}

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
    make("p", {}, badge(lookOf(cell), `${LOOKS[lookOf(cell)][0]} ${status}`), LOOKS[lookOf(cell)][2]),
    make("p", {}, cell.reason),
    factList(Object.entries(cell.facts)),
    make("div", {}, cell.fix && [make("h3", {}, "What to change"), ...fixParts(cell.fix)]),
    ...cell.findings.map((id) => findingElement(findings.get(id))),
  ];
}

function start() {
  byId("answer").append(
    ...data.problems.map((text) => make("p", { className: "problem" }, text)),
    ...data.answers.map((text) => make("p", {}, make("strong", {}, text))),
    make("p", {}, `${data.tally || "No cells"}.`),
  );
  const statuses = new Set([...cells.values()].flatMap(statusesOf));
  addOptions(byId("check"), [...new Set(data.rows.map((row) => row.check))].sort().map((check) => [check]));
  addOptions(byId("status"), [...Object.keys(LOOKS), NO_VERDICT].filter((one) => statuses.has(one)).map((one) => [one]));
  addOptions(byId("on"), data.releases.map((release) => [release]));
  drawLegend(Object.fromEntries(Object.entries(LOOKS).filter(([look]) => statuses.has(look))));
  byId("pins").append(make("ul", {}, data.pins.map((text) => make("li", {}, text))));
  byId("pins").hidden = !data.pins.length;
  followAddress(["cell", "finding"], drawView, panelFor);
}

start();
