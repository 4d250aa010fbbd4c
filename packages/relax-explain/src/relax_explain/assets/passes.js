// The Passes tab: the stages of the compile with their times, and what the chosen one did to the program.

const STAGE_NOTES = {
  "Between passes": "Checking the program and ordering the passes.",
  "Generate code":
    "Scheduling the kernels, compiling them, and packing the weights. The Kernels tab has the code.",
};

class PassesView {
  constructor({ passes }) {
    Object.assign(this, { passes, typed: false });
    if (!passes.length) {
      this.element = notice(
        "A saved file does not keep its passes. Explain the model that it was compiled from.",
      );
      return;
    }
    const times = passes.map((pass) => pass.seconds);
    this.entries = passes.map((pass, index) => this.entry(pass, index, Math.max(...times)));
    this.list = list(this.entries);
    const order = (text, byTime) => html("button", { class: "tool", click: () => this.sort(byTime) }, text);
    this.orders = [order("in order", false), order("by time", true)];
    const total = html("b", { class: "grow total" }, `${duration(sum(times))} in all`);
    const side = html(
      "aside",
      { class: "stages" },
      html("div", { class: "bar" }, this.orders, total),
      html("div", { class: "scroll" }, this.list),
    );
    this.text = html("div", { class: "column" });
    this.element = html("div", { class: "view" }, side, this.text);
    this.sort(false);
  }

  entry({ name, lines, added, removed, seconds }, index, longest) {
    const style = { backgroundImage: bar(seconds / longest, "right") };
    return html(
      "a",
      { class: "entry", href: address("passes", index), style },
      html("span", { class: lines.length || STAGE_NOTES[name] ? "grow clip" : "grow clip faint" }, name),
      added > 0 && html("span", { class: "plus" }, `+${added}`),
      removed > 0 && html("span", { class: "minus" }, `−${removed}`),
      html("span", { class: "time" }, duration(seconds)),
    );
  }

  sort(byTime) {
    const order = [...this.passes.keys()];
    if (byTime) order.sort((a, b) => this.passes[b].seconds - this.passes[a].seconds);
    const entries = order.map((index) => this.entries[index]);
    choose(this.orders, this.orders[byTime ? 1 : 0]);
    fill(this.list, entries);
  }

  focus() {
    this.list?.querySelector("[tabindex='0']").focus();
  }

  // The change that a stage made, or with `whole`, the program after it.
  program(lines, whole) {
    if (!whole) return diff(lines, this.typed);
    const kept = lines
      .filter((line) => line[0] !== "-")
      .map((line) => (this.typed ? line : untyped(line)).slice(1));
    return html("pre", {}, kept.join("\n"));
  }

  // The address is "passes/STAGE", with "/result" for the whole program.
  show(key, mode) {
    if (!this.passes.length) return;
    const index = positionIn(this.passes, key) ?? 0;
    const { name, lines } = this.passes[index];
    const whole = mode === "result";
    choose(this.entries, this.entries[index]);
    this.list.makeStop(this.entries[index]);
    this.entries[index].scrollIntoView({ block: "nearest" });
    const title = html("b", { class: "grow clip" }, name);
    if (!lines.length) {
      fill(
        this.text,
        html("div", { class: "bar" }, title),
        notice(STAGE_NOTES[name] ?? "It changed nothing."),
      );
      return;
    }
    const body = html("div", { class: "scroll", tabindex: 0 }, this.program(lines, whole));
    const change = (event) => {
      this.typed = event.target.checked;
      fill(body, this.program(lines, whole));
    };
    const types = html(
      "label",
      {},
      html("input", { type: "checkbox", checked: this.typed, change }),
      " types",
    );
    const modes = [
      tool(["passes", index], "change", !whole),
      tool(["passes", index, "result"], "result", whole),
    ];
    fill(this.text, html("div", { class: "bar" }, index > 0 && modes, title, types), body);
  }
}
