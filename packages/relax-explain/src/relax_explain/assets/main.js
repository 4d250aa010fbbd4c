// Unpacking the data, the tabs, and the address. A view is built when it is first shown.
// Whatever is chosen goes into the address first and is shown from there, so Back and reload need no code.

// A view has an `element`, `show(...parts)` for the rest of its address, and `focus()` for the keyboard.
const VIEWS = { graph: GraphView, kernels: KernelsView, passes: PassesView, memory: MemoryView };

class Page {
  constructor(data) {
    Object.assign(this, { data, views: {}, tabs: {}, main: html("main") });
    Object.keys(VIEWS).forEach((name, index) => {
      const attributes = { role: "tab", href: address(name), title: `Key ${index + 1}` };
      this.tabs[name] = html("a", attributes, name[0].toUpperCase() + name.slice(1));
    });
    const { title, target, profile } = data;
    const timing = profile
      ? [counted(profile.threads, "thread"), `${duration(profile.seconds)} in kernels`]
      : ["not run"];
    const tabs = html("nav", { role: "tablist" }, Object.values(this.tabs));
    document.title = `${title} · Relax`;
    document.body.append(
      html("header", {}, html("h1", {}, title), tabs, faint([target, ...timing].join(" · "))),
      this.main,
    );
    addEventListener("hashchange", () => this.follow());
    addEventListener("keydown", (event) => this.shortcut(event));
    this.show();
  }

  // With `replace`, Back skips the present address, as it should for each letter of a search.
  go(parts, replace = false) {
    if (address(...parts) !== location.hash)
      history[replace ? "replaceState" : "pushState"](null, "", address(...parts));
    this.show();
  }

  // A link that was followed may be gone or hidden now. The keyboard then goes on from what it chose.
  follow() {
    const view = this.show();
    if (document.activeElement === document.body || !document.activeElement.offsetParent) view.focus();
  }

  show() {
    // Unlike decodeURIComponent, this does not throw on a link that was cut short.
    const decoded = (part) => new URLSearchParams(`part=${part}`).get("part");
    const [first, ...parts] = location.hash.slice(1).split("/").map(decoded);
    const name = Object.hasOwn(VIEWS, first) ? first : "graph";
    for (const [other, tab] of Object.entries(this.tabs)) tab.setAttribute("aria-selected", other === name);
    for (const [other, view] of Object.entries(this.views)) view.element.hidden = other !== name;
    if (!this.views[name]) {
      this.views[name] = new VIEWS[name](this.data, this);
      this.main.append(this.views[name].element);
    }
    this.tabs[name].href = address(name, ...parts); // coming back to a tab shows what was chosen in it
    this.views[name].show(...parts);
    return this.views[name];
  }

  shortcut(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const tab = Object.values(this.tabs)[event.key - 1];
    if (event.key === "Escape" && this.views.graph?.element.hidden === false) this.views.graph.clear();
    else if (event.target.type === "search") return;
    else if (event.key === "/") {
      this.go(["graph"]);
      this.views.graph.search.query.select();
    } else if (tab) tab.click();
    else return;
    event.preventDefault();
  }
}

async function unpack() {
  const packed = atob(document.getElementById("data").textContent);
  const bytes = Uint8Array.from(packed, (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

unpack().then(
  (data) => new Page(data),
  (error) => document.body.append(notice(`This page is damaged, or the browser is too old for it: ${error}`)),
);
