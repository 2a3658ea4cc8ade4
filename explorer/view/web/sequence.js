// A program in several pieces: its graphs and breaks in running order, the break that ends this graph, and their list.

import { button, h, plural, refill } from "./dom.js";

export class Sequence {
  constructor(app) {
    this.app = app;
    this.track = h(".track");
    this.steps = h("span.tools");
    this.element = h("nav.sequence", { hidden: true, "aria-label": "Graphs and breaks" }, this.track, this.steps);
    this.ending = h(".ending", { hidden: true });
  }

  update({ sequence, graph }) {
    this.element.hidden = this.ending.hidden = !sequence;
    const key = JSON.stringify([graph, sequence]);
    if (!sequence || key === this.key) return;
    Object.assign(this, { items: sequence, graph, key, chosen: null });
    this.at = sequence.findIndex((item) => item.graphs?.some(({ name }) => name === graph));
    refill(this.track, sequence.map((item, at) => (item.graphs ? this.pair(item) : this.marker(item, at))));
    refill(this.steps, this.step("‹", "Previous graph", -1), this.step("›", "Next graph", 1));
    this.showEnding();
    this.scrollToCurrent();
  }

  scrollToCurrent() {
    const current = this.track.children[this.at];
    if (current) this.track.scrollTop = current.offsetTop - (this.track.clientHeight - current.offsetHeight) / 2;
  }

  open(name) {
    return this.app.act("graph", { name });
  }

  // The name of the nearest forward graph on one side of a position.
  beside(at, direction) {
    const side = direction > 0 ? this.items.slice(at + 1) : this.items.slice(0, at).reverse();
    return side.find((item) => item.graphs)?.graphs[0].name;
  }

  pair({ graphs }) {
    const choice = ({ name, ops }) =>
      button("", [name, " ", h("span.size", {}, plural(ops, "op"))], () => this.open(name), {
        "aria-label": name,
        "aria-pressed": String(name === this.graph),
      });
    return h("span.pair", {}, graphs.map(choice));
  }

  marker({ source, text, reason }, at) {
    const title = [`Graph break at ${source}`, text, reason].filter(Boolean).join("\n");
    return button(".marker", source, () => this.list(at), { title, "aria-label": `Graph break at ${source}` });
  }

  // At either end it stays focusable, so that stepping by keyboard does not lose its place.
  step(text, label, direction) {
    const name = this.beside(this.at, direction);
    const properties = { title: label, "aria-label": label, "aria-disabled": String(!name) };
    return button(".button", text, () => name && this.open(name), properties);
  }

  showEnding() {
    const following = this.items[this.at + 1];
    const next = this.beside(this.at, 1);
    this.ending.hidden = !following;
    if (!following) return;
    const { source, text, reason } = following;
    const cause = following.graphs
      ? h("span.cause.muted", {}, "The program goes on in another graph.")
      : button(".cause", [h("div", {}, h("b", {}, `Graph break at ${source}`), " ", h("code", {}, text)), h("div", {}, reason)],
          () => this.list(this.at + 1), { title: reason });
    refill(this.ending, cause, next && button(".button", `${next} ›`, () => this.open(next), { title: "The next graph" }));
  }

  async list(at) {
    this.chosen = at;
    await this.app.showTab("Breaks");
    const { panel } = this.app;
    const entry = panel.querySelector("[aria-current]");
    if (entry) panel.scrollTop += entry.getBoundingClientRect().top - panel.getBoundingClientRect().top - 40;
  }

  tab() {
    const chip = (word, name) => name && [h("span.muted", {}, word), button(".chip", name, () => this.open(name))];
    const entry = ({ source, text, reason }, at) =>
      h(".entry.graph-break", { "aria-current": at === (this.chosen ?? this.at + 1) && "true" },
        h("b", {}, source),
        text && h("pre.expression", {}, text),
        h("p", {}, reason),
        h(".chips", {}, chip("after", this.beside(at, -1)), chip("before", this.beside(at, 1))),
      );
    return [
      h("p.muted", {}, "At each of these lines one graph ends and Python takes over. Nothing fuses across a break."),
      this.items.map((item, at) => !item.graphs && entry(item, at)),
    ];
  }
}
