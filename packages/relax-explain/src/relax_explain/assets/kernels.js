// The Kernels tab: the profile's table, above the code and the source nodes of the chosen kernel.

// How many source nodes a row names. A link leads to the rest.
const NAMED_NODES = 2;
const SOURCES = "source nodes";

// A column of numbers. `value(speed)` is what it sorts by, and `format` makes that its text.
const column = (title, meaning, value, format = String) => ({ title, meaning, value, format });
const CALLS = column("calls", "How often it ran in one call of the model", (s) => s.calls);
const TIME = column("time", "Of all its calls together", (s) => s.seconds, duration);
const SHARE = column("share", "Of the time in all kernels", (s) => s.share, percent);
const SPEED_COLUMNS = [
  CALLS,
  TIME,
  column("each", "Of one call, or one turn of a loop", (s) => s.seconds / s.calls, duration),
  SHARE,
  column("GFLOP/s", "Operations in a second", (s) => s.flops_per_second, giga),
  column("GB/s", "Bytes read and written in a second", (s) => s.bytes_per_second, giga),
];
const boundName = (byMemory) => (byMemory ? "memory" : "arithmetic");
const LIMIT_COLUMNS = [
  column("of limit", "The share of this machine's limit that it reaches", (s) => s.limit, percent),
  column("bound by", "The limit that is the lower for it", (s) => s.bound && s.bound === "memory", boundName),
  column("lost", "The time that it would save at that limit", (s) => s.lost, duration),
];

function numberCell(column, speed) {
  if (!speed) return html("td", {}, column === CALLS && 0); // the kernel did not run
  const value = column.value(speed) ?? null;
  const style = column === SHARE ? { background: bar(value, "left") } : {};
  return html("td", { style }, value !== null && column.format(value));
}

class KernelsView {
  constructor(data, page) {
    Object.assign(this, { data, page, form: "loops" });
    this.columns = data.profile ? [...SPEED_COLUMNS, ...(data.limits ? LIMIT_COLUMNS : [])] : [];
    this.kernels = data.kernels.map((kernel) => {
      const all = (field) => distinct(kernel.callers.flatMap((index) => data.nodes[index][field]));
      return { ...kernel, nodes: all("nodes"), precision: all("precision"), instruction: all("instruction") };
    });
    this.rows = new Map(this.kernels.map((kernel) => [kernel, this.row(kernel)]));
    this.body = arrowKeys(html("tbody", {}, [...this.rows.values()]), "a.name");
    this.heads = this.columns.map((column) =>
      html("th", {}, html("button", { title: column.meaning, click: () => this.sort(column) }, column.title)),
    );
    const texts = (...titles) => titles.map((title) => html("th", { class: "text" }, title));
    const numbers = data.profile ? this.heads : html("th", {}, "calls");
    const head = html("tr", {}, texts("kernel"), numbers, texts("precision", "instruction", SOURCES));
    const totals = html(
      "div",
      { class: "scroll totals" },
      html("table", {}, html("thead", {}, head), this.body),
    );
    this.code = html("div", { class: "column" });
    this.element = html("div", { class: "column" }, totals, this.limitNote(), this.code);
    if (data.profile) this.sort(TIME);
  }

  limitNote() {
    const { limits, profile } = this.data;
    if (!profile) return null;
    if (!limits)
      return html("p", { class: "note faint" }, "This target does not measure the machine's limits.");
    const [cache, memory] = [limits.bandwidths[0], limits.bandwidths.at(-1)].map(([, rate]) => size(rate));
    const text =
      `The limits, measured just after: ${giga(limits.flops)} GFLOP/s in float32, or a multiple for a narrower ` +
      `instruction, and from ${cache}/s in the nearest cache to ${memory}/s in memory. ` +
      "Timing adds a few µs to each call.";
    return html("p", { class: "note faint" }, text);
  }

  row({ name, speed, callers, nodes, precision, instruction }) {
    const numbers = this.columns.map((column) => numberCell(column, speed));
    const rest = nodes.length - NAMED_NODES;
    const click = (event) => event.target.closest("a") || this.page.go(["kernels", name]);
    return html(
      "tr",
      { class: "choice", click },
      html(
        "td",
        { class: "text", title: name },
        html("a", { class: "name", href: address("kernels", name) }, name),
      ),
      this.data.profile ? numbers : html("td", {}, callers.length),
      [precision, instruction].map((values) => html("td", { class: "text" }, values.join("; "))),
      html(
        "td",
        { class: "text faint" },
        rest > 0 && [link(["kernels", name, SOURCES], `all ${nodes.length}`), ": "],
        nodes.slice(0, NAMED_NODES).join(", "),
        rest > 0 && ", …",
      ),
    );
  }

  sort(column) {
    const value = ({ speed }) => (speed ? Number(column.value(speed) ?? 0) : -1);
    this.heads.forEach((head, index) =>
      head.setAttribute("aria-sort", this.columns[index] === column ? "descending" : "none"),
    );
    fill(
      this.body,
      this.kernels.toSorted((a, b) => value(b) - value(a)).map((kernel) => this.rows.get(kernel)),
    );
  }

  focus() {
    const chosenForm = this.code.querySelector(".tool[aria-current=true]");
    (chosenForm ?? this.body.querySelector("[tabindex='0']"))?.focus();
  }

  // The address is "kernels/NAME/FORM/CALLER". Calls of one kernel may be scheduled differently, so the code
  // is that of one caller, a box of the graph.
  show(name, form = this.form, caller = null) {
    const kernel = this.kernels.find((each) => each.name === name) ?? this.kernels[0];
    if (!kernel) return fill(this.code, notice("This program calls no kernel."));
    const row = this.rows.get(kernel);
    choose(this.rows.values(), row);
    this.body.makeStop(row.querySelector("a"));
    row.scrollIntoView({ block: "nearest", inline: "start" });
    const index = kernel.callers.find((each) => `${each}` === caller) ?? kernel.callers[0];
    if (index === undefined)
      return fill(this.code, notice("The host does this itself, so there is no code."));
    const listing = this.data.listings[this.data.nodes[index].listing] ?? {};
    const forms = [...Object.keys(listing), SOURCES];
    this.form = forms.includes(form) ? form : forms[0];
    const missing = this.data.passes.length
      ? "This target generates no code."
      : "A saved file keeps no listings.";
    const sources = [
      forms.length === 1 && caption(missing),
      html("h3", {}, counted(kernel.nodes.length, "source node")),
    ];
    return fill(
      this.code,
      html(
        "div",
        { class: "bar" },
        forms.map((each) => tool(["kernels", kernel.name, each, index], each, each === this.form)),
        html("b", { class: "grow clip" }, kernel.name),
        link(["graph", index], "Show in the graph"),
      ),
      this.form === SOURCES
        ? html("div", { class: "scroll padded sources", tabindex: 0 }, sources, paths(kernel.nodes))
        : html("pre", { class: "scroll", tabindex: 0 }, listing[this.form]),
    );
  }
}
