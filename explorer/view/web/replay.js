// The Replay tab: the partitioner's decisions, one at a time.

import { sentences } from "./details.js";
import { button, fill, h } from "./dom.js";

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
    this.element = h("div", {},
      h(".row", {}, back, this.slider, forth),
      this.text,
      h("p.muted", {}, "Ops with the same tag are one group so far. Pale ops are in none."),
    );
  }

  tab() {
    this.show(false);
    return this.element;
  }

  // One question is out at a time, so dragging the slider never builds a queue.
  async show(follow) {
    this.wanted = { follow: follow || this.wanted?.follow };
    if (this.isBusy) return;
    this.isBusy = true;
    try {
      while (this.wanted) {
        const { follow } = this.wanted;
        this.wanted = null;
        const step = await this.app.ask("replay", { count: this.slider.valueAsNumber });
        this.slider.max = step.total;
        if (follow && step.ops.length) await this.app.reveal([...step.ops, ...step.path]);
        if (this.app.tab === "Replay") this.draw(step, follow);
      }
    } finally {
      this.isBusy = false;
    }
  }

  draw(step, follow) {
    const { graph } = this.app;
    const kind = step.kind && h(["merge", "done"].includes(step.kind) ? "span.pill.fused" : "span.pill.apart", {}, step.kind);
    fill(this.text, h(".heading", {}, h("h3", {}, `Step ${step.count} of ${step.total}`), kind), sentences(step.text));
    const numbers = new Map(step.groups.flatMap((ops, number) => ops.map((op) => [op, number])));
    const groupOf = (item) => (item.kind === "op" ? numbers.get(item.ops[0]) : undefined);
    const grouped = graph.items.filter((item) => groupOf(item) !== undefined);
    const joined = graph.edges.filter(({ from, to }) => groupOf(from) !== undefined && groupOf(from) === groupOf(to));
    const shown = [...new Set(grouped.map(groupOf))];
    graph.mark("grouped", [...graph.holding([...numbers.keys()]), ...joined]);
    graph.tag("group", grouped.map((item) => [item, `G${shown.length - shown.indexOf(groupOf(item))}`]));
    graph.mark("selected", graph.holding(step.ops));
    graph.markPath(step.path);
    if (follow) graph.bringIntoView(graph.holding([...step.ops, ...step.path]));
  }

  clear() {
    this.app.graph.mark("grouped", []);
    this.app.graph.tag("group", []);
  }
}
