// The Replay tab: the partitioner's decisions, one at a time.

import { opChip, sentences } from "./details.js";
import { button, fill, h } from "./dom.js";

const MAX_LISTED = 8;
const KEY = "Ops with the same tag are one group so far. An op whose primitives lie in several groups has each tag. Pale ops are in none, or folded away.";

export class Replay {
  constructor(app) {
    this.app = app;
    this.slider = h("input", { type: "range", min: 0, value: 0, "aria-label": "Step", oninput: () => this.show(true) });
    const step = (by) => () => {
      this.slider.valueAsNumber += by;
      this.show(true);
    };
    const back = button(".button", "◀", step(-1), { "aria-label": "Previous step" });
    const forth = button(".button", "▶", step(1), { "aria-label": "Next step" });
    this.text = h("div", { "aria-live": "polite" });
    this.controls = h(".row", {}, back, this.slider, forth);
    this.element = h("div", {}, this.controls, this.text);
  }

  tab() {
    this.show(!this.element.isConnected);
    return this.element;
  }

  // Each graph and plan has its own steps.
  rewind() {
    this.slider.value = 0;
    this.isBusy = false; // the question that was out gets no answer now
  }

  // One question is out at a time, so dragging the slider never builds a queue.
  async show(follow) {
    this.wanted = { follow: follow || this.wanted?.follow };
    if (this.isBusy) return;
    this.isBusy = true;
    try {
      while (this.wanted) {
        const { follow } = this.wanted;
        const plan = this.app.planKey;
        this.wanted = null;
        const step = await this.app.ask("replay", { count: this.slider.valueAsNumber }).catch(() => null);
        if (!step) continue;
        if (follow && step.ops?.length) await this.app.reveal([...step.ops, ...step.path]);
        if (this.app.tab !== "Replay" || plan !== this.app.planKey) continue;
        this.controls.hidden = Boolean(step.call);
        if (step.call) fill(this.text, sentences(step.text), h("pre.expression", {}, step.call));
        else this.draw(step, follow);
        this.app.element.classList.toggle("fx-replayed", step.count === step.total);
      }
    } finally {
      this.isBusy = false;
    }
  }

  draw(step, follow) {
    const { graph } = this.app;
    const kind = step.kind && h(["merge", "done"].includes(step.kind) ? "span.pill.fused" : "span.pill.apart", {}, step.kind);
    const tags = new Map(Object.entries(step.tags));
    const tagged = (op) => [h("dt", {}, opChip(this.app, op)), h("dd", {}, tags.get(op).join(" "))];
    this.slider.max = step.total;
    fill(this.text,
      h(".heading", {}, h("h3", {}, `Step ${step.count} of ${step.total}`), kind),
      sentences(step.text),
      h("dl.facts", {}, step.ops.slice(0, MAX_LISTED).map(tagged)),
      h("p.muted", {}, KEY),
    );
    const own = (item) => (item.kind === "op" && tags.get(item.ops[0])) || [];
    const groupsOf = (item) => own(item).filter((tag) => tag !== "eager");
    const joins = ({ from, to }) => groupsOf(from).some((tag) => groupsOf(to).includes(tag));
    // An op that is folded away, or a view that is drawn beside its op, is tagged by name during its own steps.
    const hidden = (item) => item.ops.slice(item.kind === "op" ? 1 : 0).filter((op) => step.ops.includes(op));
    const text = (item) => [own(item).join(" "), ...hidden(item).slice(0, 2).map((op) => `${op}: ${tags.get(op).join(" ")}`)];
    graph.mark("grouped", [...graph.items.filter((item) => groupsOf(item).length), ...graph.edges.filter(joins)]);
    graph.tag("group", graph.items.map((item) => [item, text(item).filter(Boolean).join(", ")]).filter(([, words]) => words));
    graph.mark("selected", graph.holding(step.ops));
    graph.markPath(step.path);
    const marked = graph.holding([...step.ops, ...step.path]);
    if (follow) graph.bringIntoView(marked, false, step.kind === "done" ? 1 : marked.length);
  }

  clear() {
    this.app.graph.mark("grouped", []);
    this.app.graph.tag("group", []);
  }
}
