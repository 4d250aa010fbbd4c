// The Graph tab: the drawing, with an overview to its left and the chosen box's details to its right.

// The colours end below this share of the slowest calls, or one large kernel would leave all others pale.
const HOTTEST_SHARE = 1 / 40;
// The limits of the zoom, and the least at which the graph opens, since below that its text cannot be read.
const ZOOM = { least: 0.1, most: 2, readable: 0.7 };

class GraphView {
  constructor(data, page) {
    Object.assign(this, { data, page, zoom: null });
    const { nodes, edges } = data;
    const times = nodes.flatMap((node) => node.speed?.seconds ?? []).sort((a, b) => b - a);
    this.slowest = times[Math.floor(times.length * HOTTEST_SHARE)] || 1;
    const points = [...nodes.map((node) => node.at), ...edges.flatMap((edge) => edge.bends ?? [])];
    const last = (axis) => points.reduce((most, at) => Math.max(most, at[axis]), 0);
    const [x, y] = centreOf([last(0), last(1)]);
    this.width = x + NODE.width / 2 + NODE.margin;
    this.height = y + NODE.height / 2 + NODE.margin;

    const marked = (found) =>
      this.boxes.forEach((each, index) => each.classList.toggle("dim", found !== null && !found.has(index)));
    // Each result of a search replaces the one before in the history, so that Back leaves the search at once.
    const visit = (parts) => {
      page.go(["graph", ...parts], this.visited === location.hash);
      this.visited = parts.length || this.search.query.value ? location.hash : null;
    };
    this.search = new Search(data, marked, visit);
    this.sheet = html("div", { class: "sheet" }, (this.canvas = this.drawing()));
    const click = (event) => event.target.closest(".node, .reach") || this.clear();
    // Firefox would make what scrolls a stop of the Tab key, before the boxes.
    const scrolling = { class: "scroll graph", tabindex: -1, scroll: () => this.moveWindow(), click };
    this.scroller = html("div", scrolling, this.sheet);
    new ResizeObserver(() => this.moveWindow()).observe(this.scroller);
    this.details = html("aside", { "aria-label": "Details" });
    const picture = html("div", { class: "row" }, this.overview(), this.scroller);
    const left = html("div", { class: "column" }, this.tools(), picture);
    this.element = html("div", { class: "view" }, left, this.details);
  }

  // How hot a box is, from 0 to 1.
  level(node) {
    return Math.min((node.speed?.seconds ?? 0) / this.slowest, 1);
  }

  drawing() {
    const { nodes, edges } = this.data;
    const isFar = (edge) => !edge.bends && !edge.carried;
    const kindOf = (edge) => `edge${edge.carried ? " carried" : ""}${isFar(edge) ? " far" : ""}`;
    const far = nodes.map(() => 0);
    for (const { from, to } of edges.filter(isFar)) {
      far[from]++;
      far[to]++;
    }
    this.paths = edges.map((edge) =>
      svg("path", { class: kindOf(edge), d: edgePath(edge, nodes[edge.from], nodes[edge.to]) }),
    );
    this.boxes = nodes.map((node, index) => box(node, index, this.level(node), far[index]));
    // A wider, invisible copy of an edge is easier to point at.
    const reaches = edges.map(({ bends, reason, from }, index) => {
      const attributes = {
        class: "reach",
        d: this.paths[index].getAttribute("d"),
        click: () => this.page.go(["graph", from]),
      };
      return bends && reason && svg("path", attributes, svg("title", {}, `Not fused: ${reason}`));
    });
    const extent = { width: this.width, height: this.height };
    const parts = [frameRectangles(nodes), svg("svg", extent, this.paths, reaches), this.boxes];
    return arrowKeys(html("div", { class: "canvas", style: pixels(extent) }, parts));
  }

  tools() {
    const zoom = (text, title, factor) =>
      html(
        "button",
        { class: "tool", title, "aria-label": title, click: () => this.setZoom(this.zoom * factor) },
        text,
      );
    const background = `linear-gradient(to right, ${[0, 0.1, 0.3, 0.6, 1].map((at) => `${heat(at)} ${100 * at}%`)})`;
    const scale = html(
      "span",
      { class: "legend" },
      faint("0"),
      html("span", { class: "scale", style: { background } }),
      faint(`≥ ${duration(this.slowest)}`),
    );
    const buttons = [zoom("−", "Zoom out", 0.8), zoom("+", "Zoom in", 1.25)];
    return html(
      "div",
      { class: "bar" },
      this.search.query,
      this.search.count,
      this.data.profile && scale,
      buttons,
    );
  }

  // The whole graph as a narrow strip, with a bar for the time of each call. A click there scrolls to it.
  overview() {
    const bars = this.data.nodes
      .filter((node) => node.speed)
      .map((node) => {
        const level = this.level(node);
        const height = Math.max(NODE.height, this.height / 500); // so that a bar is about a pixel at least
        const y = centreOf(node.at)[1] - height / 2;
        return svg("rect", {
          y,
          height,
          width: 0.04 + 0.92 * level,
          style: { fill: heat(0.3 + 0.7 * level) },
        });
      });
    this.window = svg("rect", { class: "window", width: 1 });
    const jump = (event) => {
      const { top, height } = event.currentTarget.getBoundingClientRect();
      if (event.buttons) this.centre(null, ((event.clientY - top) / height) * this.height);
    };
    const frame = { viewBox: `0 0 1 ${this.height}`, preserveAspectRatio: "none" };
    return svg(
      "svg",
      { class: "overview", ...frame, pointerdown: jump, pointermove: jump },
      bars,
      this.window,
    );
  }

  // Keep the overview's rectangle on the part of the graph that is in view.
  moveWindow() {
    this.window.setAttribute("y", this.scroller.scrollTop / (this.zoom ?? 1));
    this.window.setAttribute("height", this.scroller.clientHeight / (this.zoom ?? 1));
  }

  // Scroll to a point of the drawing. With null for x, scroll only up or down.
  centre(x, y) {
    const { scroller, zoom } = this;
    if (x !== null) scroller.scrollLeft = x * zoom - scroller.clientWidth / 2;
    scroller.scrollTop = y * zoom - scroller.clientHeight / 2;
    this.moveWindow();
  }

  // What is in the middle of the view stays there.
  setZoom(zoom) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.scroller;
    const before = this.zoom ?? zoom;
    const x = Math.min((scrollLeft + clientWidth / 2) / before, this.width - clientWidth / 2 / before);
    this.zoom = Math.max(ZOOM.least, Math.min(ZOOM.most, zoom));
    this.canvas.style.transform = `scale(${this.zoom})`;
    Object.assign(
      this.sheet.style,
      pixels({ width: this.width * this.zoom, height: this.height * this.zoom }),
    );
    this.centre(Math.max(x, 0), (scrollTop + clientHeight / 2) / before);
  }

  start() {
    this.setZoom(Math.max(ZOOM.readable, Math.min(1, this.scroller.clientWidth / this.width)));
    const top = this.data.nodes.find((node) => node.at[1] === 0);
    if (top) this.centre(centreOf(top.at)[0], 0);
  }

  reveal(index) {
    const [own, view] = [this.boxes[index], this.scroller].map((each) => each.getBoundingClientRect());
    const inView =
      own.top >= view.top && own.bottom <= view.bottom && own.left >= view.left && own.right <= view.right;
    if (!inView) this.centre(...centreOf(this.data.nodes[index].at));
    this.canvas.makeStop(this.boxes[index]);
  }

  clear() {
    this.search.query.value = "";
    this.search.offer(null);
  }

  focus() {
    this.canvas.querySelector("[tabindex='0']")?.focus({ preventScroll: true });
  }

  // The address is "graph/BOX", or "graph/gone/NUMBER" for a source node that has no box.
  show(key, number) {
    const { data, search } = this;
    if (this.zoom === null) this.start();
    const index = positionIn(data.nodes, key);
    const gone = key === "gone" && data.gone[positionIn(data.gone, number)];
    choose(this.boxes, this.boxes[index]);
    data.edges.forEach((edge, k) =>
      this.paths[k].classList.toggle("lit", [edge.from, edge.to].includes(index)),
    );
    if (index !== null) this.reveal(index);
    const offer = (found) => {
      search.query.focus();
      search.offer(found);
    };
    if (index !== null) fill(this.details, describeBox(data, index));
    else fill(this.details, gone ? describeGone(data, gone) : summary(data, offer));
    this.details.scrollTop = 0;
  }
}
