// The search box. A result is the rest of an address in the graph: [box], or ["gone", source node].

// How closely a name matches, the best first. "fc1" is a whole word of "/fc1/Gemm", but only a part of "fc10".
const MATCH = { exact: 0, butForCase: 1, wholeWords: 2, part: 3, none: 4 };
// Among equally close matches. A source node may be in several boxes, as a convolution is in its padding too.
const RANK = { mainBox: 0, kernelOrOperator: 1, otherBox: 2, gone: 3 };

function closeness(name, query) {
  const [text, wanted] = [name.toLowerCase(), query.toLowerCase()];
  if (text === wanted) return name === query ? MATCH.exact : MATCH.butForCase;
  const isLetter = (at) => /[\p{L}\p{N}]/u.test(text[at] ?? "");
  for (let at = text.indexOf(wanted); at >= 0; at = text.indexOf(wanted, at + 1))
    if (!isLetter(at - 1) && !isLetter(at + wanted.length)) return MATCH.wholeWords;
  return text.includes(wanted) ? MATCH.part : MATCH.none;
}

// All the names that can be found, each with its result and its rank.
function searchEntries(nodes, gone) {
  const mostEffort = new Map();
  for (const node of nodes)
    for (const name of node.nodes) mostEffort.set(name, Math.max(mostEffort.get(name) ?? 0, node.effort));
  const entries = [];
  nodes.forEach((node, index) => {
    const add = (name, rank) => entries.push({ name, parts: [index], rank });
    for (const name of node.nodes) add(name, node.effort < mostEffort.get(name) ? RANK.otherBox : RANK.mainBox);
    for (const name of [node.name, ...(node.operators ?? [])]) add(name, RANK.kernelOrOperator);
  });
  gone.forEach(({ name }, index) => entries.push({ name, parts: ["gone", index], rank: RANK.gone }));
  return entries;
}

class Search {
  // `marked` is told the boxes that were found, or null for no search. `visit` is told the result to show.
  constructor({ nodes, gone }, marked, visit) {
    Object.assign(this, { marked, visit, found: [], cursor: -1 });
    this.entries = searchEntries(nodes, gone);
    const label = "Find a source node, operator or kernel";
    this.query = html("input", {
      type: "search",
      placeholder: `${label} ( / )`,
      "aria-label": label,
      input: () => this.find(this.query.value.trim()),
      keydown: (event) => event.key === "Enter" && this.next(event.shiftKey ? -1 : 1),
    });
    this.count = html("span", { class: "faint grow clip", role: "status" });
  }

  find(text) {
    if (!text) return this.offer(null);
    const matches = this.entries
      .map((entry) => ({ ...entry, closeness: closeness(entry.name, text) }))
      .filter((entry) => entry.closeness !== MATCH.none)
      .sort((a, b) => a.closeness - b.closeness || a.rank - b.rank);
    const eachOnce = new Map(matches.map(({ parts }) => [`${parts}`, parts]));
    return this.offer([...eachOnce.values()]);
  }

  // Show the first of `found`. Enter steps through the others.
  offer(found) {
    Object.assign(this, { found: found ?? [], cursor: -1 });
    this.marked(found && new Set(found.map(([box]) => box)));
    fill(this.count, found && "Nothing found");
    if (this.found.length) this.next(1);
    else this.visit([]);
  }

  next(direction) {
    const { length } = this.found;
    if (!length) return;
    this.cursor = (this.cursor + direction + length) % length;
    fill(this.count, `${this.cursor + 1} of ${length}`, length > 1 && "; Enter for the next");
    this.visit(this.found[this.cursor]);
  }
}
