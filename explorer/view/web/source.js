// The Source view. It lies over the graph, which keeps its layout underneath, and it marks the app's selection.

import { button, checkbox, fill, h, refill } from "./dom.js";
import { Listings } from "./listings.js";

const FEW_LISTINGS = 3; // these need no choice of order
const MANY_LISTINGS = 8; // above this, the costliest come first at the start

export class SourceView {
  constructor(app) {
    this.app = app;
    this.isOpen = false;
    this.key = null;
    this.listings = null;
    this.pointed = null;
    this.loading = null;
    this.marked = null;
    this.element = h(".source-view", { hidden: true, tabindex: -1, role: "region", "aria-label": "Source" });
    this.element.addEventListener("keydown", (event) => {
      if (event.key === "Escape") app.select(null);
      if (event.key !== "/") return;
      app.search.focus();
      event.preventDefault();
    });
    this.choice = h(".views", { role: "group", "aria-label": "View" });
    this.order = checkbox("Costliest first", () => this.draw());
    this.order.classList.add("fx-order");
    this.order.hidden = true;
    this.byCost = this.order.querySelector("input");
    this.methods = h("span.methods", { hidden: true });
    this.showChoice();
  }

  showChoice() {
    const choice = (text, isSource) =>
      button("", text, () => this.open(isSource), { "aria-pressed": String(isSource === this.isOpen) });
    refill(this.choice, choice("Graph", false), choice("Source", true));
  }

  async open(isOpen) {
    const { app } = this;
    if (isOpen !== this.isOpen) {
      this.isOpen = isOpen;
      this.marked = null;
      this.element.hidden = this.methods.hidden = !isOpen;
      this.offerOrder();
      app.element.classList.toggle("fx-in-source", isOpen);
      this.showChoice();
      if (!app.selection) app.showTab();
      if (!isOpen) app.keepSelectionInView();
    }
    await this.update();
    this.mark();
  }

  // Its data is asked for only while it is open. Another graph of the same plan needs none.
  async update() {
    if (!this.isOpen) return;
    const { expression, digest, run, traces, graph } = this.app.overview;
    const key = JSON.stringify([expression, digest, run, traces, this.app.budget.card]);
    if (key !== this.key) {
      this.key = key;
      this.loading = this.load(key);
    } else if (this.listings && this.listings.graph !== graph) {
      this.draw();
    }
    await this.loading;
  }

  async load(key) {
    if (!this.listings) fill(this.element, h("p.muted", {}, "Reading the source…"));
    this.element.inert = true;
    const data = await this.app.ask("source", { card: this.app.budget.card }).catch(() => null);
    if (key !== this.key) return this.loading;
    this.element.inert = false;
    if (data && !this.listings) this.byCost.checked = data.text.listings.length > MANY_LISTINGS;
    this.listings = data && new Listings(this, data);
    if (data) return this.draw();
    this.key = null;
    fill(this.element);
  }

  offerOrder() {
    this.order.hidden = !this.isOpen || !(this.listings?.data.text.listings.length > FEW_LISTINGS);
  }

  draw() {
    const { listings } = this;
    const { columns, notice } = listings.data;
    this.offerOrder();
    refill(this.element, listings.table(this.pointed, this.byCost.checked));
    const methods = [...new Set(columns.map(({ method }) => `${method[0].toUpperCase()}${method.slice(1)}.`))];
    if (columns.some(({ slow = {} }) => Object.keys(slow).length)) methods.push("⚠ marks a kernel far slower than its bytes allow.");
    fill(this.methods, methods.join(" "), notice && h("span.warning", {}, ` ${notice.text} In Python: ${notice.call}`));
    this.mark();
  }

  // Scrolls to a new selection, unless some of it is in view.
  mark() {
    if (!this.isOpen || !this.listings) return;
    const { selection } = this.app;
    if (this.pointed && selection !== this.pointed.selection) {
      this.pointed = null;
      this.element.querySelector(".fx-pointed")?.classList.remove("fx-pointed");
    }
    const rows = this.listings.mark(selection);
    if (selection !== this.marked && !rows.some((row) => this.isInView(row))) this.scrollTo(rows[0]);
    this.marked = selection;
  }

  isInView(row) {
    const [box, area] = [row, this.element].map((each) => each.getBoundingClientRect());
    const head = this.element.querySelector("thead").offsetHeight;
    return box.top >= area.top + head && box.bottom <= area.bottom;
  }

  // scrollIntoView would move the notebook too.
  scrollTo(row, share = 0.35) {
    if (!row) return;
    const [box, area] = [row, this.element].map((each) => each.getBoundingClientRect());
    const head = this.element.querySelector("thead").offsetHeight;
    this.element.scrollTop += box.top - area.top - head - share * (area.height - head);
  }

  // Shows the line that a piece of advice is about. One that no listing has gets a listing of its own.
  async pointAt(place) {
    this.pointed = { ...place, selection: this.app.selection };
    await this.open(true);
    if (!this.listings) return;
    this.draw();
    this.scrollTo(this.element.querySelector(".fx-pointed"));
  }
}
