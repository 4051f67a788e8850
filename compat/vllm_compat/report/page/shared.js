"use strict";
// What the report and the site share: elements, the grid, the panel, and the address.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const plural = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;

// Strings among the children become text nodes, never markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const faint = (...text) => make("p", { className: "faint" }, ...text);
const badge = (look, text) => make("span", { className: `badge ${look}` }, text);
const addOptions = (select, pairs) => select.append(...pairs.map(([value, text]) => make("option", { value }, text ?? value)));

// Pairs of a name and its text. Those without a text are left out.
function factList(pairs) {
  return make("dl", {}, pairs.filter(([, text]) => text).flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]));
}

function copyButton(textOf, label = "Copy") {
  const button = make("button", { type: "button", ariaLive: "polite" }, label);
  button.onclick = async () => {
    const outcome = navigator.clipboard?.writeText(textOf()) ?? Promise.reject();
    button.textContent = await outcome.then(() => "Copied", () => "Select the text to copy it");
    setTimeout(() => (button.textContent = label), 2000);
  };
  return button;
}

const block = (text, ...content) =>
  text && make("div", { className: "block" }, make("pre", { tabIndex: 0 }, content.length ? content : text), copyButton(() => text));

// Explain those of our terms that the elements' sentences use.
function termsIn(...elements) {
  const sentences = elements.flatMap((element) => [...element.querySelectorAll("p, dt, dd, h3")]);
  const text = sentences.map((part) => part.textContent).join(" ");
  const used = Object.entries(data.terms).filter(([term]) => new RegExp(`\\b${term}s?\\b`, "i").test(text));
  return make("div", { className: "terms faint" }, used.length > 0 && [make("h3", {}, "Words used here"), factList(used)]);
}

// The grid. `looks` gives each look of a cell its sign, its word and its meaning.

function drawLegend(looks) {
  const entries = Object.entries(looks).map(([look, [sign, word, meaning]]) => [badge(look, `${sign} ${word}`), meaning]);
  byId("legend").append(factList(entries), faint("Arrow keys move between cells, and Enter opens one."));
}

function cellLink(look, [sign, word], release, subject, href) {
  const label = `${subject}${release}: ${word}`;
  const parts = [make("span", { className: "version" }, release), sign, make("span", { className: "word" }, ` ${word}`)];
  return make("a", { href, className: `state ${look}`, ariaLabel: label, title: label }, parts);
}

function drawColumns(titles, releases) {
  const headings = titles.map((text) => make("th", { scope: "col" }, text));
  const columns = releases.map((text) => make("th", { scope: "col", className: "release" }, make("span", {}, text)));
  byId("grid").tHead.replaceChildren(make("tr", {}, headings, columns));
}

// Put items on the page a step at a time, so that a large table stays quick. The address keeps the count.
function fill(parent, button, items, step, elementOf) {
  const extend = (count) => {
    parent.append(...items.slice(parent.children.length, count).map(elementOf));
    const left = items.length - parent.children.length;
    button.hidden = left === 0;
    button.textContent = `Show more (${left.toLocaleString("en")} left)`;
  };
  parent.replaceChildren();
  extend(Math.max(step, Number(asked().get(button.id)) || 0));
  button.onclick = () => {
    extend(parent.children.length + step);
    history.replaceState(null, "", address({ [button.id]: parent.children.length }));
  };
}

function drawRows(rows, step, rowOf) {
  const body = byId("grid").tBodies[0];
  fill(body, byId("more-rows"), rows, step, (row) => {
    const element = rowOf(row);
    for (const link of element.querySelectorAll("a")) link.tabIndex = -1;
    return element;
  });
  body.querySelector("a")?.setAttribute("tabindex", "0");
}

// The grid is one stop for Tab, and the arrow keys move within it.
function moveFocus(event) {
  const [down, right] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
  const start = event.target.closest("td, th");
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

// The address holds the whole view: the filters, by their names, and what the panel shows.

const asked = () => new URLSearchParams(location.hash.slice(1));
const filters = () => [...byId("filters").elements].filter((field) => field.name);
const valueOf = (field) => (field.type === "checkbox" ? (field.checked ? "yes" : "") : field.value);

// The address with these changes. An empty value takes its key out.
function address(changes, from = asked()) {
  const entries = Object.entries({ ...Object.fromEntries(from), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(entries)}`;
}

// `drawView` gets the filters' values. `panelFor` gets the address, and gives a title and content, or nothing.
function followAddress(panelKeys, drawView, panelFor) {
  const panel = byId("panel");
  const closed = Object.fromEntries(panelKeys.map((key) => [key, ""]));
  const chosen = () => Object.fromEntries(filters().map((field) => [field.name, valueOf(field)]));
  let drawn;

  function follow() {
    for (const field of filters()) {
      const value = asked().get(field.name) ?? "";
      if (valueOf(field) !== value) Object.assign(field, field.type === "checkbox" ? { checked: Boolean(value) } : { value });
    }
    // Drawing the view again would lose the focus that the panel gives back.
    if (drawn !== (drawn = JSON.stringify(chosen()))) drawView(chosen());
    const [title, ...content] = panelFor(asked()) ?? [];
    if (title === undefined) return panel.close();
    const close = make("button", { type: "button", onclick: () => panel.close() }, "Close");
    const heading = make("h2", { id: "panel-title" }, title);
    const body = make("div", {}, content);
    panel.replaceChildren(make("header", {}, heading, copyButton(() => location.href, "Copy link"), close), body, termsIn(body));
    if (!panel.open) panel.showModal();
    close.focus();
  }

  byId("filters").oninput = (event) => {
    // One step back undoes a whole word, and not its last letter.
    const typing = event.target.type === "search";
    history[typing && history.state?.typing ? "replaceState" : "pushState"]({ typing }, "", address(chosen(), []));
    follow();
  };
  byId("filters").onsubmit = (event) => event.preventDefault();
  // A link keeps the view as it is now, which may have grown since the link was made.
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    const wanted = new URLSearchParams(link?.hash.slice(1));
    if (panelKeys.some((key) => wanted.has(key))) link.href = address({ ...closed, ...Object.fromEntries(wanted) });
  });
  panel.onclose = () => panel.open || !panelKeys.some((key) => asked().has(key)) || history.pushState(null, "", address(closed));
  byId("grid").addEventListener("keydown", moveFocus);
  byId("grid").addEventListener("focusin", keepTabStop);
  addEventListener("hashchange", follow);
  follow();
}
