// The site.
const PAGE_SIZE = 100;
const LOOKS = {
  pass: ["✓", "ran right", "A small copy of the model ran, and agreed with transformers."],
  uncompared: ["(✓)", "ran unchecked", "A small copy ran without a crash. There was no right answer to compare with."],
  fail: ["✗", "failed", "A small copy crashed, or gave wrong results."],
  refused: ["⊘", "refused", "The release would not load a small copy, and said why."],
  untested: ["?", "no verdict", "It was tried, and that showed nothing either way."],
  "not-run": ["?", "not run", "The release registers it. Whether it runs right is not recorded."],
  unregistered: ["–", "not listed", data.unregistered],
  present: ["✓", "has it", "The release has it."],
  absent: ["✗", "lacks it", "The release does not have it."],
  unknown: ["?", "not recorded", "The release has the switch. Its parser was not asked for this form."],
};
const newest = data.releases.at(-1);
const columns = [...new Set([...Object.keys(data.runs), newest])];
const linkTo = (entry, release) => address({ kind: entry.kind, name: entry.name, vllm: release ?? "" });
const filled = (sentence, values) => data.ofModel[sentence].replace(/{(\w+)}/g, (_, key) => values[key]);

function lookOf(entry, release) {
  const has = presenceOf(entry, release);
  if (entry.kind !== ARCHITECTURE) return { 1: "present", 0: "absent", "?": "unknown" }[has];
  return entry.verdicts[release]?.[0].replace("unsupported", "refused") ?? (has === "1" ? "not-run" : "unregistered");
}

function stateLink(entry, release) {
  const look = lookOf(entry, release);
  return cellLink(look, LOOKS[look], release, `${entry.name} on `, linkTo(entry, release));
}

function matchSentence(match) {
  return match && make("p", { className: match.isGuess ? "guess" : "faint" }, filled(match.isGuess ? "guess" : "listed", match));
}

function rowElement(entry, releases, match) {
  const name = make("th", { scope: "row" }, entryLink(entry), faint(`${entry.kind}, ${entry.lines[0].join(": ")}`), matchSentence(match));
  return make("tr", {}, name, releases.map((release) => make("td", { className: "cell" }, stateLink(entry, release))));
}

function drawView({ q, only, status, on }) {
  const pair = releasesIn(q);
  for (const part of document.querySelectorAll(".of-names")) part.hidden = Boolean(pair);
  byId("comparison").hidden = !pair;
  if (pair) return drawComparison(...pair);
  const [found, models] = search(q);
  const releases = on ? [on] : columns;
  const hasStatus = (entry) => !status || releases.some((release) => lookOf(entry, release) === status);
  const entries = found.filter((entry) => [entry.kind, ""].includes(only) && hasStatus(entry));
  drawColumns(["Name"], releases);
  drawRows(entries, PAGE_SIZE, (entry) => rowElement(entry, releases, entry.kind === ARCHITECTURE && models.get(entry.name)));
  byId("count").textContent = plural(entries.length, "name");
  const advice = found.length ? "The filters leave out all that has this name." : data.notFound;
  byId("notice").textContent = entries.length ? "" : advice;
}

// As answers.about_model does.
function modelFacts(entry, match) {
  const recipe = closestRecipe(match.model);
  const least = Object.hasOwn(data.leastReleases, lastPart(match.model)) && data.leastReleases[lastPart(match.model)];
  return [
    ["first release", data.releases[entry.has.indexOf("1")]],
    ["its recipe", least && filled("least", { release: least })],
    ["parsers", recipe ? filled("parsers", { flags: data.parsers[recipe], example: recipe }) : data.ofModel.none],
  ];
}

function onRelease(entry, release) {
  const look = lookOf(entry, release);
  const [sign, word, meaning] = LOOKS[look];
  const run = entry.verdicts[release] && data.runs[release];
  return [
    make("h3", {}, `On vLLM ${release}`),
    make("p", {}, badge(look, `${sign} ${word}`), meaning),
    ...(entry.verdicts[release]?.[1] ?? []).map(([label, text]) => (label === "flags" ? block(text) : make("p", {}, label && `${label}: `, text))),
    run && faint(`Tried on ${run.date}, with transformers ${run.transformers}.`),
  ];
}

function panelFor(wanted) {
  const entry = data.entries.find((other) => other.name === wanted.get("name") && other.kind === wanted.get("kind"));
  if (!entry) return null;
  const release = data.releases.find((version) => version === wanted.get("vllm"));
  const match = entry.kind === ARCHITECTURE && search(wanted.get("q") ?? "")[1].get(entry.name);
  const links = data.releases.map((version) => stateLink(entry, version));
  links[data.releases.indexOf(release)]?.setAttribute("aria-current", "true");
  // The pattern for a model lets nothing through that a shell would read.
  const [lead, command] = match?.model?.includes("/") ? ["To check this model:", `vllm-compat run --model ${match.model} --vllm latest`] : entry.check;
  return [
    entry.name,
    matchSentence(match),
    ...(release ? onRelease(entry, release) : []),
    factList([...(match ? modelFacts(entry, match) : []), ...[...entry.lines, ...entry.ran].map(([label, text]) => [label || "note", text])]),
    faint(data.evidence[entry.evidence]),
    make("p", {}, lead),
    block(command.replace(/\S+$/, (last) => release ?? last)),
    make("h3", {}, "Every release"),
    make("div", { className: "releases" }, links.reverse()),
  ];
}

// Only a config's architecture goes into the address, since the rest may be private.
function takeConfig(text) {
  byId("search").value = architectureIn(text) ?? "";
  byId("search").dispatchEvent(new Event("input", { bubbles: true }));
  if (!architectureIn(text)) byId("notice").textContent = "That config names no architectures.";
}

function start() {
  byId("recorded").textContent = `Recorded by vllm-compat from ${data.releases.length} releases, on ${data.date}. Select a cell for its evidence.`;
  addOptions(byId("only"), data.kinds.map((kind) => [kind]));
  addOptions(byId("status"), Object.entries(LOOKS).map(([look, [, word]]) => [look, word]));
  for (const id of ["on", "from", "to"]) addOptions(byId(id), data.releases.map((release) => [release]).reverse());
  drawLegend(LOOKS);
  byId("to-manual").hidden = !data.hasManual;
  byId("to-changes").href = address({ q: `${columns.at(-2) ?? data.releases[0]}..${newest}` }, []);
  const lastRun = Object.keys(data.runs).at(-1);
  Object.assign(byId("to-failures"), { href: address({ status: "fail", on: lastRun }, []), textContent: `What fails on ${lastRun}` });
  byId("ends").onchange = () => (location.hash = address({ q: `${byId("from").value}..${byId("to").value}` }, []));
  byId("search").oninput = (event) => {
    if (!/"(model_type|architectures)"\s*:.*[\]}]/.test(event.target.value)) return;
    event.stopPropagation();
    takeConfig(event.target.value);
  };
  byId("open").onclick = () => byId("file").click();
  byId("file").onchange = async ({ target }) => {
    takeConfig(await target.files[0].text());
    target.value = "";
  };
  followAddress(["kind", "name", "vllm"], drawView, panelFor);
}

start();
