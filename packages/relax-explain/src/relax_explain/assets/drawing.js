// The shapes of the graph: boxes, frames and edges, at the columns and rows that the layout gave them.

// In pixels: the size of a box, the height of one that is no kernel, and the grid that they stand on.
const NODE = { width: 236, height: 46, small: 28, column: 256, row: 74, margin: 48 };
// How many letters of operators' names fit in a box. The edges of a chip take the room of CHIP_EDGES.
const CHIP_LETTERS = 32;
const CHIP_EDGES = 3;

const heightOf = (node) => (node.kind === "kernel" ? NODE.height : NODE.small);
const centreOf = ([column, row]) => [
  NODE.margin + NODE.width / 2 + column * NODE.column,
  NODE.margin / 2 + NODE.height / 2 + row * NODE.row,
];
const pixels = (lengths) =>
  Object.fromEntries(Object.entries(lengths).map(([key, value]) => [key, `${value}px`]));

// The middles of the upper and the lower side of a box.
function topAndBottom(at, height) {
  const [x, y] = centreOf(at);
  return { top: [x, y - height / 2], bottom: [x, y + height / 2] };
}

// The SVG path of an edge. It runs straight through each row that it passes, and curves between the rows.
function edgePath(edge, source, user) {
  const passed = (edge.bends ?? []).map((at) => topAndBottom(at, NODE.height));
  const points = [
    topAndBottom(source.at, heightOf(source)).bottom,
    ...passed.flatMap(({ top, bottom }) => [top, bottom]),
    topAndBottom(user.at, heightOf(user)).top,
  ];
  if (!edge.bends) {
    // With no lane of its own it goes round the side: a long edge on the left, and back up a loop on the right.
    const [[x0, y0], [x1, y1]] = points;
    const side = edge.carried ? Math.max(x0, x1) + NODE.column / 2 : Math.min(x0, x1) - NODE.column / 2;
    const turn = (NODE.row - NODE.height) / 4;
    const aside = edge.carried ? NODE.width / 3 : 0;
    return `M${x0 + aside},${y0}v${turn}H${side}V${y1 - turn}H${x1 + aside}V${y1}`;
  }
  const curves = points.slice(1).map(([x, y], index) => {
    const [fromX, fromY] = points[index];
    return `C${fromX},${(fromY + y) / 2} ${x},${(fromY + y) / 2} ${x},${y}`;
  });
  return `M${points[0]}${curves.join("")}`;
}

// A rectangle around each head and its nodes, outer ones first.
function frameRectangles(nodes) {
  const bounds = nodes.map((node) => {
    const [x, y] = centreOf(node.at);
    const [across, down] = [NODE.width / 2, heightOf(node) / 2];
    return { left: x - across, right: x + across, top: y - down, bottom: y + down, holdsFrame: false };
  });
  // A frame's nodes come after its head, so going backwards finishes each frame before the one around it.
  for (let index = nodes.length - 1; index >= 0; index--) {
    const [own, outer] = [bounds[index], bounds[nodes[index].frame]];
    if (isHead(nodes[index])) {
      // A frame around another needs only a thin margin outside that.
      const [across, down] = own.holdsFrame ? [8, 4] : [18, 11];
      Object.assign(own, { left: own.left - across, right: own.right + across, top: own.top - 8 });
      own.bottom += down;
    }
    if (!outer) continue;
    outer.left = Math.min(outer.left, own.left);
    outer.right = Math.max(outer.right, own.right);
    outer.bottom = Math.max(outer.bottom, own.bottom);
    outer.holdsFrame ||= isHead(nodes[index]);
  }
  return nodes.map((node, index) => {
    const { left, right, top, bottom } = bounds[index];
    const style = pixels({ left, top, width: right - left, height: bottom - top });
    return isHead(node) && html("div", { class: `frame ${node.kind}`, style });
  });
}

// Which operators a box leaves out first: the views. Those that do the main work are the last.
function importance(operator) {
  if (/^(reshape|permute_dims|strided_slice|broadcast_to|expand_dims|squeeze)$/.test(operator)) return 0;
  return /conv|matmul|linear|attention|norm|softmax|pool/.test(operator) ? 2 : 1;
}

// The names of as many of a kernel's operators as fit on a line, and a count of the rest.
function chips(node) {
  const letters = (names) => sum(names.map((name) => name.length + CHIP_EDGES));
  const shown = node.operators.length ? [...node.operators] : [node.name];
  while (shown.length > 1 && letters(shown) > CHIP_LETTERS) {
    const ranks = shown.map(importance);
    shown.splice(ranks.lastIndexOf(Math.min(...ranks)), 1);
  }
  const hidden = node.operators.length - shown.length;
  return html(
    "span",
    { class: "chips" },
    shown.map((name) => html("span", { class: "chip clip" }, name)),
    hidden > 0 && html("span", { class: "chip count" }, `+${hidden}`),
  );
}

// `level` is its heat from 0 to 1, and `far` the number of its edges that are too long to be drawn always.
function box(node, index, level, far) {
  const [x, y] = centreOf(node.at);
  const { speed, kind } = node;
  const height = heightOf(node);
  const style = pixels({ left: x - NODE.width / 2, top: y - height / 2, width: NODE.width, height });
  if (speed) style.background = heat(level);
  let time = entriesText(node);
  if (speed) time = speed.calls > 1 ? turns(speed) : duration(speed.seconds);
  return html(
    "a",
    { class: `node ${kind}`, style, title: titleOf(node), href: address("graph", index) },
    kind === "kernel" && chips(node),
    html(
      "span",
      {},
      html("span", { class: "grow clip" }, kind === "kernel" ? node.types.join(", ") : titleOf(node)),
      far > 0 && html("span", { title: `${counted(far, "long edge")}, drawn when chosen` }, `⇅${far}`),
      time && html("b", {}, time),
    ),
  );
}
