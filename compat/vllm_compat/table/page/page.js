"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE_SIZE = 100;
// For each state of a cell: its sign, its word, and what it means.
const STATES = {
  pass: ["✓", "ran right", "A miniature ran, and agreed with transformers."],
  fail: ["✗", "failed", "A miniature crashed, or gave wrong results."],
  unsupported: ["⊘", "refused", "The release refused the miniature."],
  untested: ["?", "no verdict", "It was tried, and that showed nothing either way."],
  "not-run": ["?", "not run", "The release registers it. Whether it runs right is not recorded."],
  unregistered: ["–", "not listed", data.unregistered],
  present: ["✓", "has it", "The release's source has it."],
  absent: ["✗", "lacks it", "The release's source does not have it."],
};
const columns = [...new Set([...Object.keys(data.runs), data.releases.at(-1)])];
const [search, kind, panel, more] = ["search", "kind", "panel", "more"].map((id) => document.getElementById(id));
let shown = PAGE_SIZE;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function stateOf(entry, release) {
  const isThere = entry.has[data.releases.indexOf(release)] === "1";
  if (entry.kind !== "architecture") return isThere ? "present" : "absent";
  return entry.verdicts[release]?.[0] ?? (isThere ? "not-run" : "unregistered");
}

function address(entry, release) {
  return "#" + new URLSearchParams({ kind: entry.kind, name: entry.name, ...(release && { vllm: release }) });
}

function cell(entry, release, hasWord) {
  const state = stateOf(entry, release);
  const [sign, word] = STATES[state];
  const version = element("span", { className: "version" }, release);
  const properties = { className: `state ${state}`, href: address(entry, release), title: word };
  const link = element("a", properties, version, hasWord ? `${sign} ${word}` : ` ${sign}`);
  link.setAttribute("aria-label", `${entry.name} on ${release}: ${word}`);
  return link;
}

function row(entry) {
  const name = element("a", { href: address(entry) }, entry.name);
  const ranges = element("div", { className: "faint" }, `${entry.kind}, ${entry.ranges}`);
  const cells = columns.map((release) => element("td", {}, cell(entry, release, true)));
  return element("tr", {}, element("th", { scope: "row" }, name, ranges), ...cells);
}

function plain(text) {
  return text.toLowerCase().replace(/^\s*arch:|=.*|[\s_-]/g, "");
}

function drawRows() {
  const wanted = plain(search.value);
  const found = data.entries.filter((entry) => plain(entry.name).includes(wanted) && [entry.kind, ""].includes(kind.value));
  found.sort((a, b) => (plain(b.name) === wanted) - (plain(a.name) === wanted));
  document.querySelector("#grid tbody").replaceChildren(...found.slice(0, shown).map(row));
  document.getElementById("count").textContent = `${found.length} of ${data.entries.length} names`;
  more.hidden = found.length <= shown;
  more.textContent = `Show more (${found.length - shown} left)`;
}

function onRelease(entry, release) {
  const [, word, meaning] = STATES[stateOf(entry, release)];
  const lines = entry.verdicts[release]?.[1] ?? [["", meaning]];
  const run = entry.verdicts[release] && data.runs[release];
  return [
    element("h3", {}, `On vLLM ${release}: ${word}`),
    ...lines.map(([label, text]) => (label === "flags" ? element("pre", {}, text) : element("p", {}, label ? `${label}: ${text}` : text))),
    ...(run ? [element("p", { className: "faint" }, `Tried on ${run.date}, with transformers ${run.transformers}.`)] : []),
  ];
}

function drawPanel() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const entry = data.entries.find((other) => other.name === asked.get("name") && other.kind === asked.get("kind"));
  if (!entry) return panel.close();
  const release = data.releases.find((version) => version === asked.get("vllm"));
  const links = data.releases.map((version) => cell(entry, version, false));
  links[data.releases.indexOf(release)]?.setAttribute("aria-current", "true");
  const close = element("button", { type: "button", onclick: () => panel.close() }, "Close");
  panel.replaceChildren(
    element("header", {}, element("h2", { id: "panel-title" }, entry.name), close),
    element("p", {}, `${entry.kind}, ${entry.ranges}`),
    ...(release ? onRelease(entry, release) : []),
    element("p", { className: "faint" }, entry.evidence),
    element("p", {}, entry.check[0]),
    element("pre", {}, entry.check[1].replace(/\S+$/, (last) => release ?? last)),
    element("h4", {}, "Every release"),
    element("div", { className: "releases" }, ...links.reverse()),
  );
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
}

document.getElementById("recorded").textContent =
  `Recorded by vllm-compat from the sources of ${data.releases.length} releases, read on ${data.date}, and from runs of ` +
  "miniatures. Select a cell for its evidence, and for the command that checks your own case.";
kind.append(...data.kinds.map((name) => element("option", {}, name)));
document.getElementById("legend").append(
  ...Object.entries(STATES).map(([state, [sign, word, title]]) => element("li", { className: `state ${state}`, title }, `${sign} ${word}`)),
);
document.querySelector("#grid thead").append(element("tr", {}, ...["vLLM", ...columns].map((text) => element("th", { scope: "col" }, text))));
document.getElementById("filters").onsubmit = (event) => event.preventDefault();
search.oninput = kind.onchange = () => {
  shown = PAGE_SIZE;
  drawRows();
};
more.onclick = () => {
  shown += 5 * PAGE_SIZE;
  drawRows();
};
panel.onclose = () => panel.open || history.replaceState(null, "", location.pathname);
addEventListener("hashchange", drawPanel);
drawRows();
drawPanel();
