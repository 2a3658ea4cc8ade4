// The picture: shows an overview's SVG, marks ops in it, and turns clicks and keys into calls on the app.

import { h } from "./dom.js";
import { Viewport } from "./viewport.js";

const SVG = "http://www.w3.org/2000/svg";
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_HELP =
  "Graph. Arrows move, Enter selects or opens, W asks why against the selection, Backspace closes, slash searches.";

export class GraphView {
  constructor(app) {
    this.app = app;
    this.content = document.createElementNS(SVG, "g");
    this.content.setAttribute("class", "fx-picture");
    const svg = document.createElementNS(SVG, "svg");
    svg.append(this.content);
    this.spoken = h(".hidden", { "aria-live": "polite" });
    this.element = h(".surface", { tabindex: 0, role: "application", "aria-label": KEY_HELP }, svg, this.spoken);
    this.viewport = new Viewport(this.element, this.content);
    this.items = [];
    this.edges = [];
    this.element.addEventListener("click", (event) => this.click(event));
    this.element.addEventListener("keydown", (event) => this.key(event));
  }

  show(picture) {
    this.content.innerHTML = picture.svg; // written and escaped by svg.py
    this.items = picture.items.map((item) => ({ ...item }));
    for (const element of this.content.querySelectorAll("[data-item]")) {
      const item = this.items[element.dataset.item];
      item[element.classList.contains("fx-box-title") ? "heading" : "element"] = element;
    }
    this.edges = [...this.content.querySelectorAll(".fx-edge")].map((element, index) => ({
      element,
      from: this.items[element.dataset.from],
      to: this.items[element.dataset.to],
      cut: picture.cuts[index],
    }));
    this.viewport.size = picture;
    this.viewport.apply();
    this.moveCursor(this.item(this.cursor?.key), false);
  }

  item(key) {
    return this.items.find((item) => item.key === key);
  }

  // The item and all that its box holds.
  within(item) {
    return [item, ...this.items.filter((each) => each.parent === item.key).flatMap((each) => this.within(each))];
  }

  // The nodes that are these ops or hide them, in the order of the ops.
  holding(ops) {
    const order = new Map(ops.map((op, index) => [op, index]));
    const first = (item) => item.ops.reduce((least, op) => Math.min(least, order.get(op) ?? Infinity), Infinity);
    const found = this.items.map((item) => [first(item), item]).filter(([index]) => index < Infinity);
    return found.sort((a, b) => a[0] - b[0]).map(([, item]) => item);
  }

  mark(name, marked) {
    const chosen = new Set(marked);
    for (const each of [...this.items, ...this.edges]) each.element.classList.toggle(`fx-${name}`, chosen.has(each));
  }

  markPath(ops) {
    const nodes = new Set(this.holding(ops));
    const follows = ({ from, to }) => ops.some((op, index) => from.ops.includes(op) && to.ops.includes(ops[index + 1]));
    const joins = (edge) => follows({ from: this.item(edge.from.far) ?? edge.from, to: this.item(edge.to.far) ?? edge.to });
    this.mark("path", ops.length ? [...nodes, ...this.edges.filter(joins)] : []);
  }

  // A short word on the corner of some nodes, so that colour is not the only signal.
  tag(name, texts) {
    for (const old of this.content.querySelectorAll(`.fx-tag-${name}`)) old.remove();
    for (const [item, text] of texts) {
      const shape = item.element.querySelector(".fx-shape");
      const tag = document.createElementNS(SVG, "text");
      tag.setAttribute("class", `fx-tag fx-tag-${name}`);
      tag.setAttribute("x", shape.x.baseVal.value + shape.width.baseVal.value - 2);
      tag.setAttribute("y", shape.y.baseVal.value - 2);
      tag.textContent = text;
      item.element.append(tag);
    }
  }

  // A box counts by its title.
  isInView(item) {
    const [box, area] = [item.heading ?? item.element, this.element].map((each) => each.getBoundingClientRect());
    const [x, y] = [box.left + box.width / 2, box.top + box.height / 2];
    return area.left < x && x < area.right && area.top < y && y < area.bottom;
  }

  bringIntoView(items, centred, needed) {
    this.viewport.bringIntoView(items.map((item) => item.element), centred, needed);
  }

  // Runs a change of picture so that the item stays under the pointer.
  async anchored(key, change) {
    const before = this.item(key)?.element.getBoundingClientRect();
    await change();
    const item = this.item(key);
    if (!before || !item) return;
    const after = item.element.getBoundingClientRect();
    this.viewport.pan((before.left + before.right - after.left - after.right) / 2, before.top - after.top);
    if (this.viewport.fittingScale() >= this.viewport.scale) this.viewport.fit();
    else this.bringIntoView([item]);
  }

  click(event) {
    if (this.viewport.dragged) return;
    this.element.focus({ preventScroll: true });
    const target = event.target.closest(".fx-edge, [data-item]");
    const item = this.items[target?.dataset.item];
    const cut = this.edges.find((edge) => edge.element === target)?.cut;
    this.moveCursor(item, false);
    if (cut) this.app.select(this.app.cutSelection(cut));
    else if (!item) this.app.select(null);
    else if (item.isBox && event.target.closest(".fx-close")) this.app.close(item);
    else this.app.activate(item, event.shiftKey || event.ctrlKey || event.metaKey);
  }

  key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { app, cursor, viewport } = this;
    const direction = DIRECTIONS[event.key];
    const actions = {
      Enter: () => cursor && app.activate(cursor, event.shiftKey),
      " ": () => cursor && app.activate(cursor, event.shiftKey),
      w: () => cursor && app.activate(cursor, true),
      Backspace: () => cursor && app.close(cursor.isBox ? cursor : this.item(cursor.parent)),
      Escape: () => app.select(null),
      "/": () => app.search.focus(),
      "+": () => viewport.zoom(1.25),
      "=": () => viewport.zoom(1.25),
      "-": () => viewport.zoom(0.8),
      0: () => viewport.fit(),
    };
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (direction && event.shiftKey) viewport.pan(-60 * direction[0], -60 * direction[1]);
    else if (direction) this.moveCursor(this.neighbour(direction), true);
    else if (action) action();
    else return;
    event.preventDefault();
  }

  moveCursor(item, follow) {
    this.cursor = item;
    this.mark("cursor", [item]);
    if (!item || !follow) return;
    this.spoken.textContent = item.element.querySelector("title")?.textContent ?? item.title;
    this.viewport.bringIntoView([item.heading ?? item.element]);
  }

  // The nearest item in a direction, where sideways distance counts for less going up or down.
  neighbour([dx, dy]) {
    const centre = (item) => {
      const box = (item.heading ?? item.element).getBoundingClientRect();
      return [box.left + box.width / 2, box.top + box.height / 2];
    };
    if (!this.cursor) return this.items.toSorted((a, b) => centre(a)[1] - centre(b)[1])[0];
    const [x, y] = centre(this.cursor);
    let [best, least] = [this.cursor, Infinity];
    for (const item of this.items) {
      const [across, down] = [centre(item)[0] - x, centre(item)[1] - y];
      const ahead = across * dx + down * dy;
      const distance = ahead + (dx ? 20 * Math.abs(down) : 0.1 * Math.abs(across));
      if (ahead > 2 && distance < least) [best, least] = [item, distance];
    }
    return best;
  }
}
