// Find what a user's words stand for, as search.py and families.py do. A test holds them together.
const rules = data.rules;
const ARCHITECTURE = "architecture";
const architectures = new Map(data.entries.filter((entry) => entry.kind === ARCHITECTURE).map((entry) => [entry.name, entry]));
const isWord = (part) => /^[a-z]/.test(part);
const lastPart = (model) => model.toLowerCase().split("/").at(-1);

function takenApart(model, families = []) {
  let text = lastPart(model);
  for (const [pattern, replacement] of rules.rewrites) text = text.replace(new RegExp(pattern, "g"), replacement);
  const size = new RegExp(rules.size, "g");
  const endings = families.filter((family) => family.length >= rules.shortestEnding).sort((a, b) => b.length - a.length);
  const parts = (text.replace(size, " ").match(new RegExp(rules.part, "g")) ?? [])
    .filter((part) => !rules.idle.includes(part))
    .map((part) => endings.find((family) => part.endsWith(family)) ?? part);
  return { parts, words: [...new Set(parts.filter(isWord))], sizes: [...new Set(text.match(size))] };
}

function likeness(asked, known) {
  const family = known.parts[0] ?? "";
  if (rules.telling.includes(family) || !(family[1] ? asked.words : asked.parts.slice(0, 1)).includes(family)) return null;
  const versionOf = ({ parts }) => Number(parts.slice(parts.indexOf(family)).find((part) => !isWord(part)) ?? 1);
  const [ours, theirs] = [versionOf(asked), versionOf(known)];
  const others = known.words.filter((word) => !asked.words.includes(word) && (asked.sizes.length || word !== "moe"));
  const lacking = asked.words.filter((word) => !known.words.includes(word));
  return [
    Math.floor(ours) === Math.floor(theirs),
    -[...others, ...lacking].filter((word) => rules.telling.includes(word)).length,
    asked.words.filter((word) => known.words.includes(word) && word !== "moe").length - others.length,
    theirs <= ours,
    -Math.abs(ours - theirs),
    asked.sizes.filter((size) => known.sizes.includes(size)).length,
  ];
}

const examples = Object.keys(data.examples).map((model) => [model, takenApart(model)]);

function mostLike(model) {
  const asked = takenApart(model, examples.flatMap(([, name]) => name.parts.slice(0, 1)));
  const compare = (a, b) => a.map((measure, place) => measure - b[place]).find(Boolean) ?? 0;
  const scored = examples.map(([one, name]) => [one, likeness(asked, name)]).filter(([, score]) => score);
  const best = scored.map(([, score]) => score).sort(compare).at(-1);
  return scored.filter(([, score]) => compare(score, best) === 0).map(([one]) => one);
}

// For each architecture that the text may be a model of: the example that says so, and whether it is a guess.
function modelsFor(text) {
  const model = text.trim().match(rules.model)?.[1];
  const found = new Map();
  if (!model) return found;
  const isSame = (one) => one.includes("/") && [one.toLowerCase(), lastPart(one)].includes(model.toLowerCase());
  const same = Object.keys(data.examples).filter(isSame);
  for (const example of same.length ? same : mostLike(model)) {
    for (const name of data.examples[example]) if (!found.has(name)) found.set(name, { model, example, isGuess: !same.length });
  }
  return found;
}

function closestRecipe(model) {
  const parts = takenApart(model).parts.join(" ");
  const alike = Object.keys(data.parsers).filter((one) => parts && takenApart(one).parts.join(" ") === parts);
  const isOwn = (one) => lastPart(one) === lastPart(model);
  return alike.sort((a, b) => isOwn(b) - isOwn(a) || a.length - b.length)[0];
}

// The architecture that a config.json names, or null for any other text.
function architectureIn(text) {
  const names = text.match(/"architectures"\s*:\s*\[(.*?)\]/s)?.[1].match(/\w+/g);
  return names ? (names.find((name) => architectures.has(name)) ?? names[0]) : null;
}

const plain = (text) => text.toLowerCase().replace(/[\s._-]/g, "");

// Return the entries for the text, the likeliest first, and the models that it stands for.
function search(text) {
  // The --no- form of a switch is shown only when it is asked for.
  const entries = data.entries.filter((entry) => !entry.isNegation || /no[-_]/.test(text));
  if (!text.trim()) return [entries, new Map()];
  const word = text.trim().match(rules.word)[1];
  const isModel = /^\S*\/|^[\w-]+\.\d/.test(text.trim().split(/[\s=]/)[0]);
  const wanted = plain(isModel ? text : word);
  const isExact = (entry) => (/^-\w/.test(word) ? entry.name === word.replace(/\d+$/, "") : plain(entry.name) === wanted);
  const isName = word.startsWith("-") || entries.some((entry) => isExact(entry) && !entry.kind.endsWith("parser"));
  const models = isName || /For[A-Z]/.test(word) ? new Map() : modelsFor(text);
  const hasPart = (entry) => wanted && !/^-\w/.test(word) && plain(entry.name).includes(wanted);
  const isArchitecture = (entry) => entry.kind === ARCHITECTURE;
  const rank = (entry) => (isArchitecture(entry) && models.has(entry.name) ? 0 : isName && isExact(entry) ? 1 : isArchitecture(entry) ? 2 : isExact(entry) ? 3 : 4);
  const found = entries.filter((entry) => rank(entry) === 0 || isExact(entry) || hasPart(entry));
  const isOfKind = (entry) => !word.startsWith("-") || entry.name.startsWith("-");
  return [found.filter(isOfKind).sort((a, b) => rank(a) - rank(b)), models];
}
