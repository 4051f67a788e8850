// What changed between two releases, in the sections of comparison.py. A test holds them together.
const texts = data.comparison;
const presenceOf = (entry, release) => entry.has[data.releases.indexOf(release)];

// The two releases of "A..B", or null for any other text. One that the table lacks stays as it was typed.
function releasesIn(text) {
  const [, ...ends] = text.match(texts.pair) ?? [];
  const short = (version) => version.replace(/(\.0)+$/, "");
  const named = (end) => (!end || end === "latest" ? data.releases.at(-1) : (data.releases.find((one) => short(one) === short(end)) ?? end));
  return ends[0] ? ends.map(named) : null;
}

const entryLink = (entry, release) => make("a", { href: linkTo(entry, release) }, entry.name);
const line = (label, ...content) => make("li", {}, label && make("strong", {}, `${label} `), ...content);

function onlyIn(one, other, withSuccessors) {
  return data.kinds.flatMap((kind) => {
    const only = data.entries.filter((entry) => entry.kind === kind && presenceOf(entry, one) === "1" && presenceOf(entry, other) === "0");
    const names = new Set(only.map((entry) => entry.name));
    const shown = only.filter((entry) => !(entry.isNegation && names.has(`--${entry.name.slice(5)}`)));
    const successorOf = (entry) => withSuccessors && entry.successors?.[other];
    const rest = shown.filter((entry) => !successorOf(entry)).flatMap((entry) => [", ", entryLink(entry, other)]);
    const replaced = shown.filter(successorOf).map((entry) => line(kind, entryLink(entry, other), ` → ${successorOf(entry)}`));
    return rest.length ? [...replaced, line(kind, rest.slice(1))] : replaced;
  });
}

function changedDefaults(before, after) {
  if (![before, after].every((release) => data.parsed.includes(release))) return [line("", texts.noDefaults)];
  return data.entries.flatMap((entry) => {
    const [was, now] = [before, after].map((release) => entry.defaults?.find((one) => presenceOf(one, release) === "1"));
    return was && now && was.meaning !== now.meaning ? [line("", entryLink(entry, after), `: ${was.shown} → ${now.shown}`)] : [];
  });
}

function changedVerdicts(before, after) {
  if (!(data.runs[before] && data.runs[after])) return [line("", texts.noVerdicts)];
  const changed = [...architectures.values()].filter(({ verdicts }) => verdicts[before] && verdicts[after] && verdicts[before][0] !== verdicts[after][0]);
  const place = (entry) => texts.order.indexOf(entry.verdicts[after][0]);
  const wordOf = (entry, release) => LOOKS[lookOf(entry, release)][1];
  return changed.sort((a, b) => place(a) - place(b)).map((entry) => {
    const why = place(entry) < 3 && `. ${entry.verdicts[after][1][0][1]}`;
    return line(wordOf(entry, after), entryLink(entry, after), ` (before: ${wordOf(entry, before)})`, why);
  });
}

function drawComparison(before, after) {
  [byId("from").value, byId("to").value] = [before, after];
  const unknown = [before, after].find((release) => !data.releases.includes(release));
  if (unknown) return byId("changes").replaceChildren(make("p", {}, `The table has no release ${unknown}.`));
  const sections = [onlyIn(before, after, true), changedDefaults(before, after), changedVerdicts(before, after), onlyIn(after, before, false)];
  const parts = sections.flatMap((lines, place) => [
    make("h2", {}, texts.titles[place]),
    make("ul", {}, lines.length ? lines : line("", texts.nothing)),
  ]);
  const changes = make("div", {}, parts, make("p", {}, texts.yourOwn), block(`vllm-compat upgrade --vllm ${after}`));
  byId("changes").replaceChildren(changes, termsIn(changes));
}
