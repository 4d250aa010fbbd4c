// The Memory tab: the bytes that are alive at each kernel call, and the tensors of the chosen call.

// From the bottom of the chart up.
const TENSOR_KINDS = ["input", "state", "output", "intermediate", "workspace"];

// Round values for an axis, in at most five steps from 0 to at least `most`.
function ticks(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 4) / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => 5 * each >= most);
  return Array.from({ length: Math.max(Math.ceil(most / step), 1) + 1 }, (_, index) => index * step);
}

class MemoryView {
  constructor(data, page) {
    const { calls, peak, weights, tensors } = data.memory;
    Object.assign(this, { data, page, ...data.memory });
    if (!calls.length) {
      this.element = notice("This program calls no kernel.");
      return;
    }
    const input = () => this.go(this.slider.valueAsNumber - 1, true);
    this.slider = html("input", {
      type: "range",
      min: 1,
      max: calls.length,
      "aria-label": "Kernel call",
      input,
    });
    this.chosen = html("section", { class: "alive" });
    const title = peak
      ? [
          `Tensors take at most ${size(peak.bytes)}, at `,
          link(["memory", calls[peak.call].node], `call ${peak.call + 1}`),
        ]
      : "The model did not run, so sizes are formulas";
    const atStart = tensors.filter(({ kind, node }) => kind === "state" && data.nodes[node].kind === "state");
    const bytesOf = (records) => size(sum(records.map((record) => record.bytes)));
    this.element = html(
      "div",
      { class: "scroll padded memory" },
      html("h2", {}, title),
      facts([
        ["Weights", `${bytesOf(weights)} in ${counted(weights.length, "tensor")}, apart from that`],
        [
          "State",
          atStart.length > 0 &&
            `${peak ? `${bytesOf(atStart)} in ` : ""}${counted(atStart.length, "tensor")}`,
        ],
      ]),
      html("div", { class: "plot" }, peak && this.chart(), this.slider, this.axis()),
      this.chosen,
      weights.length > 0 &&
        html(
          "section",
          { class: "weights" },
          html("h3", {}, "Weights, as they are stored"),
          this.weightsTable(),
        ),
    );
  }

  go(call, replace) {
    this.page.go(["memory", this.calls[call].node], replace);
  }

  // How far across the chart the middle of a call lies.
  across(call) {
    return `${(100 * (call + 0.5)) / this.calls.length}%`;
  }

  chart() {
    const { calls, totals, peak } = this;
    const levels = ticks(peak.bytes);
    // Browsers draw in single precision, so the chart is a fixed number of units high, not one for each byte.
    const y = (bytes) => 100 * (1 - bytes / levels.at(-1));
    // Each area reaches from 0 to the top of its kind, so they are drawn from the highest down.
    let heights = calls.map(() => 0);
    const areas = TENSOR_KINDS.filter((kind) => totals[kind]).map((kind) => {
      heights = heights.map((below, call) => below + totals[kind][call]);
      return svg("path", {
        class: kind,
        d: `M0,100${heights.map((bytes) => `V${y(bytes)}h1`).join("")}V100z`,
      });
    });
    const click = (event) => {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      const call = Math.floor(((event.clientX - left) / width) * calls.length);
      this.go(Math.max(0, Math.min(calls.length - 1, call)));
    };
    const side = peak.call < calls.length / 2 ? "peak" : "peak late";
    this.cursor = html("div", { class: "cursor" });
    return html(
      "div",
      { class: "chart", click, role: "img", "aria-label": "The bytes that are alive at each kernel call" },
      levels.map((bytes) =>
        html("div", { class: "level", style: { top: `${y(bytes)}%` } }, faint(size(bytes))),
      ),
      svg("svg", { viewBox: `0 0 ${calls.length} 100`, preserveAspectRatio: "none" }, areas.reverse()),
      this.cursor,
      html(
        "div",
        { class: side, style: { left: this.across(peak.call), top: `${y(peak.bytes)}%` } },
        html("span", {}, `peak ${size(peak.bytes)}`),
      ),
    );
  }

  axis() {
    const kinds = TENSOR_KINDS.filter((kind) => this.totals?.[kind]);
    const key = kinds.map((kind) => html("span", {}, html("i", { class: `swatch ${kind}` }), kind));
    return [
      html(
        "div",
        { class: "axis faint" },
        html("span", {}, 1),
        "kernel calls",
        html("span", {}, this.calls.length),
      ),
      html("div", { class: "key" }, key),
    ];
  }

  // The last source node of a kernel is the one whose result it stores.
  sourceOf(index, kind) {
    const node = this.data.nodes[index];
    if (!node) return "the host";
    const sourceNode = kind === "workspace" ? null : node.nodes.at(-1);
    return link(["graph", index], sourceNode || node.name);
  }

  weightsTable() {
    const columns = [
      ["read by", "text", ({ node }) => this.sourceOf(node)],
      ["shape", "text", ({ type }) => type],
      ["bytes", null, ({ bytes }) => bytes.toLocaleString("en")],
    ];
    return table(columns, this.weights, 10);
  }

  aliveTable(alive) {
    const columns = [
      ["source node", "text", ({ node, kind }) => this.sourceOf(node, kind)],
      ["shape", "text", ({ type }) => type],
      ["bytes", null, ({ bytes }) => bytes?.toLocaleString("en")],
      ["kind", "text", ({ kind }) => [html("i", { class: `swatch ${kind}` }), kind]],
      ["lies in", "text", ({ slot }) => (slot === null ? "its own memory" : `slot ${slot}`)],
    ];
    return table(columns, alive, 30);
  }

  arena({ formulas, slots, bytes, sizes }) {
    if (!formulas.length) return null;
    const columns = [
      ["slot", "text", (slot) => slot],
      ["bytes", null, (slot) => slots?.[slot].toLocaleString("en")],
      ["for any shape", "wrap mono", (slot) => formulas[slot]],
    ];
    const where = sizes.length ? `, where ${sizes.join(", ")}` : "";
    return html(
      "section",
      { class: "arena" },
      html("h3", {}, "The arena of this call"),
      caption(
        "Tensors that are never alive together share a slot. ",
        bytes && `All slots take ${size(bytes)}${where}.`,
      ),
      table(columns, [...formulas.keys()], 10),
    );
  }

  focus() {
    this.slider?.focus({ preventScroll: true });
  }

  // The address is "memory/BOX". Without a box, the peak is shown.
  show(key) {
    if (!this.calls.length) return;
    const asked = this.calls.findIndex(({ node }) => `${node}` === key);
    const call = asked >= 0 ? asked : (this.peak?.call ?? 0);
    const { node, arena } = this.calls[call];
    const alive = this.tensors
      .filter(({ spans }) => spans.some(([start, stop]) => start <= call && call < stop))
      .sort((a, b) => b.bytes - a.bytes);
    const total = this.peak && `: ${size(sum(alive.map(({ bytes }) => bytes)))}`;
    this.slider.value = call + 1;
    if (this.cursor) this.cursor.style.left = this.across(call);
    fill(
      this.chosen,
      html("h2", {}, `Alive at call ${call + 1}, `, link(["graph", node], this.data.nodes[node].name), total),
      this.aliveTable(alive),
      this.arena(this.arenas[arena]),
    );
  }
}
