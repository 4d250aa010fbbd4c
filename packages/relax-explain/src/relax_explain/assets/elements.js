"use strict";
// Building the page. A string given as a child always becomes text, and never markup.

// An attribute that is a function listens for the event of its name. One that is null or false is left out.
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

// Children may be nested lists. Those that are null or false are skipped, so `test && child` is a child.
function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const notice = (text) => html("p", { class: "notice" }, text);
const faint = (...text) => html("span", { class: "faint" }, text);
const caption = (...text) => html("p", { class: "faint" }, text);
// Names such as "/encoder/layer.0/MatMul", each on its own line, which may break after a slash.
const paths = (names) =>
  names.map((name) =>
    html(
      "div",
      { class: "mono path" },
      name.split(/(?<=\/)/).map((part) => [part, html("wbr")]),
    ),
  );

// An address is a tab and what is chosen in it, as in "#kernels/matmul/assembly".
const address = (...parts) => `#${parts.map(encodeURIComponent).join("/")}`;
const link = (parts, ...text) => html("a", { class: "link", href: address(...parts) }, text);
const tool = (parts, text, isChosen) =>
  html("a", { class: "tool", href: address(...parts), "aria-current": `${isChosen}` }, text);

// A list of [name, value], without the pairs that have no value.
function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return html(
    "dl",
    { class: "facts" },
    known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

const KEY_STEPS = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };

// Make the links in `container` one stop of the Tab key, within which the arrow keys move.
// The container gets a method `makeStop(link)`, which chooses the link that Tab comes to.
function arrowKeys(container, selector = "a") {
  let stop = container.querySelector(selector);
  for (const item of container.querySelectorAll("a")) item.tabIndex = item === stop ? 0 : -1;
  container.makeStop = (item) => {
    if (!item?.matches(selector)) return;
    stop.tabIndex = -1;
    (stop = item).tabIndex = 0;
  };
  container.addEventListener("focusin", (event) => container.makeStop(event.target));
  container.addEventListener("keydown", (event) => {
    const step = KEY_STEPS[event.key];
    if (!step || !stop) return;
    const items = [...container.querySelectorAll(selector)];
    items[Math.max(0, Math.min(items.length - 1, items.indexOf(stop) + step))].focus();
    event.preventDefault();
  });
  return container;
}

const list = (...items) => arrowKeys(html("div", { class: "list" }, items));
const section = (title, items) => items.length > 0 && [html("h3", {}, title), list(items)];

// Mark one of `elements` as the current one, for the style sheet and for screen readers.
function choose(elements, chosen) {
  for (const element of elements) {
    if (element === chosen) element.setAttribute("aria-current", true);
    else element.removeAttribute("aria-current");
  }
}

// `columns` are [title, class, cell(row)]. Rows past `most` are added on request.
function table(columns, rows, most = 100) {
  const head = columns.map(([title, kind]) => html("th", { class: kind }, title));
  const line = (row) =>
    html(
      "tr",
      {},
      columns.map(([, kind, cell]) => html("td", { class: kind }, cell(row))),
    );
  const whole = html("div", { class: "wide" });
  const click = () => whole.replaceWith(table(columns, rows, Infinity));
  const body = arrowKeys(html("tbody", {}, rows.slice(0, most).map(line)));
  return fill(
    whole,
    html("table", {}, html("thead", {}, html("tr", {}, head)), body),
    rows.length > most && html("button", { class: "link", click }, `Show all ${rows.length}`),
  );
}

// Three digits of `value`, in the largest of `units` that suits it. Each is 1000 times the one before.
function scaled(value, units) {
  const rounded = (number) => Number(number.toPrecision(3));
  let unit = 0;
  while (rounded(value) >= 1000 && unit < units.length - 1) {
    value /= 1000;
    unit++;
  }
  return `${rounded(value)} ${units[unit]}`;
}

// The position that a part of an address names in `items`, or null if it names none.
const positionIn = (items, part) => (/^\d+$/.test(part) && part < items.length ? Number(part) : null);

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const distinct = (values) => [...new Set(values)].filter(Boolean);
const duration = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const giga = (rate) => (rate ? (rate / 1e9).toFixed(1) : "");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const turns = ({ calls, seconds }) => `${calls.toLocaleString("en")} × ${duration(seconds / calls)}`;

// The colour for a level from 0 to 1. The square root tells the many small times apart.
const heat = (level) => `color-mix(in oklab, var(--hot) ${100 * Math.sqrt(level)}%, var(--warm))`;
const bar = (share, side) => `linear-gradient(to ${side}, var(--bar) ${100 * share}%, transparent 0)`;
