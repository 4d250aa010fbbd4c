// The panel beside the graph: a summary, one box, or a source node that has no box.

const KINDS = { host: "work of the host, between kernels", input: "input", output: "output", state: "state" };
// How many kernels each list of the summary names.
const LISTED = 8;

const isHead = (node) => ["loop", "if", "else", "function"].includes(node.kind);
const titleOf = (node) => (isHead(node) ? `${node.kind} ${node.name}`.trim() : node.name);
// A row of a list: a link with `text`, and with `numbers` at its right end.
const entry = (parts, text, ...numbers) =>
  html("a", { class: "entry", href: address(...parts) }, html("span", { class: "grow clip" }, text), numbers);

function entriesText({ kind, entries }) {
  if (entries === undefined) return null;
  return entries ? counted(entries, kind === "loop" ? "turn" : "time") : "not run";
}

function limitText(speed) {
  return speed?.limit === undefined ? null : `${percent(speed.limit)} of the ${speed.bound} limit`;
}

function slowestKernels(kernels) {
  const timed = kernels.filter((kernel) => kernel.speed);
  return timed.slice(0, LISTED).map(({ name, speed }) => {
    const each = speed.calls > 1 && faint(turns(speed));
    return entry(["kernels", name], name, each, html("b", {}, duration(speed.seconds)));
  });
}

function kernelsThatLoseMost(kernels) {
  const losing = kernels.filter(({ speed }) => speed?.lost).sort((a, b) => b.speed.lost - a.speed.lost);
  return losing.slice(0, LISTED).map(({ name, speed }) => {
    const reached = faint(`at ${percent(speed.limit)}`);
    return entry(["kernels", name], name, reached, html("b", {}, duration(speed.lost)));
  });
}

// Each reason with its number of boxes, the most frequent first. A click gives `offer` those as search results.
function reasonsToStore(edges, offer) {
  const boxesByReason = new Map();
  for (const { reason, from } of edges)
    if (reason) boxesByReason.set(reason, (boxesByReason.get(reason) ?? new Set()).add(from));
  const ranked = [...boxesByReason].sort((a, b) => b[1].size - a[1].size);
  return ranked.map(([reason, boxes]) => {
    const results = [...boxes].sort((a, b) => a - b).map((box) => [box]);
    const click = (event) => {
      event.preventDefault();
      offer(results);
    };
    const attributes = { class: "entry", href: address("graph", ...results[0]), click };
    return html("a", attributes, html("span", { class: "grow" }, reason), faint(boxes.size));
  });
}

function summary({ nodes, edges, kernels, passes, memory }, offer) {
  return [
    html("h2", {}, counted(nodes.filter((node) => node.kind === "kernel").length, "kernel call")),
    caption("Each box is one kernel, with the operators fused into it. Choose one for details."),
    memory.peak && html("p", {}, link(["memory"], `Tensors take at most ${size(memory.peak.bytes)}`)),
    section("Slowest calls", slowestKernels(kernels)),
    section("Time lost against the machine's limit", kernelsThatLoseMost(kernels)),
    section("Why results are stored, and not fused", reasonsToStore(edges, offer)),
    !passes.length && caption("A saved file does not keep the reasons."),
    html("h3", {}, "Keys"),
    caption(
      "1 to 4 choose a tab, / searches, and Escape clears. In the graph and in lists, ↑ ↓ move and Enter chooses.",
    ),
  ];
}

// The boxes at one `end` of `edges`, "from" or "to", each with the reason why it is a kernel apart.
function neighbours(nodes, title, edges, end) {
  const subject = end === "from" ? "That result" : "This result";
  const item = (edge) =>
    html(
      "div",
      { class: "neighbour" },
      link(["graph", edge[end]], titleOf(nodes[edge[end]])),
      edge.carried && faint(end === "from" ? "From the turn before. " : "In the next turn. "),
      edge.reason && [faint(`${subject} is not fused: `), edge.reason],
    );
  return section(title, edges.map(item));
}

function describeBox({ nodes, edges, profile, memory }, index) {
  const node = nodes[index];
  const { speed, operators = [] } = node;
  const rates = [
    speed?.flops_per_second && `${giga(speed.flops_per_second)} GFLOP/s`,
    speed?.bytes_per_second && `${giga(speed.bytes_per_second)} GB/s`,
  ];
  const links = node.kind === "kernel" && [
    link(["kernels", node.name, "loops", index], "Show its code"),
    memory.calls.some((call) => call.node === index) && link(["memory", index], "Show what is in memory"),
  ];
  const operatorChips = operators.map((name) => html("span", { class: "chip" }, name));
  const incoming = edges.filter((edge) => edge.to === index);
  const outgoing = edges.filter((edge) => edge.from === index);
  return [
    html("h2", {}, titleOf(node)),
    html("div", { class: "chips" }, operatorChips),
    facts([
      ["Kind", KINDS[node.kind]],
      ["Inside", node.frame !== null && link(["graph", node.frame], titleOf(nodes[node.frame]))],
      ["Ran", entriesText(node)],
      ["Time", node.seconds && `${duration(node.seconds)} in its kernels`],
      ["Each turn", node.kind === "loop" && node.seconds && duration(node.seconds / node.entries)],
      ["Time", speed && `${duration(speed.seconds)}, ${percent(speed.share)} of all`],
      ["Time", profile && !speed && node.kind === "kernel" && "it did not run"],
      ["Each turn", speed?.calls > 1 && turns(speed)],
      ["Rate", distinct(rates).join(", ")],
      ["Reaches", limitText(speed)],
      ["Loses", speed?.lost && duration(speed.lost)],
      ["Precision", node.precision],
      ["Schedule", node.schedule],
      ["Instruction", node.instruction],
      ["Result", node.declared?.join(", ")],
      ["Stored since", node.stored],
    ]),
    html("div", { class: "links" }, links),
    neighbours(nodes, "Reads", incoming, "from"),
    neighbours(nodes, "Is read by", outgoing, "to"),
    node.nodes.length > 0 && [html("h3", {}, "Source nodes"), paths(node.nodes)],
  ];
}

function describeGone({ nodes, passes }, { name, operator, fate, stage, readers }) {
  return [
    html("h2", {}, name),
    html("p", {}, "This source node has no kernel. ", fate),
    facts([
      ["Operator", operator],
      ["Removed by", stage !== null && link(["passes", stage], passes[stage].name)],
    ]),
    section(
      "Nearest boxes that depend on it",
      readers.map((index) => entry(["graph", index], titleOf(nodes[index]))),
    ),
  ];
}
