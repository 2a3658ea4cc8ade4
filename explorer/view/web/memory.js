// The Memory tab beside the time budget: a chart for eager and one for the plan, and the tensors alive at the peak.

import { button, cardChoice, h, noticeOf, plural, refill } from "./dom.js";
import { chart, scaleFor, size, total } from "./stacked.js";

const FIRST_ROWS = 8;
const SIDES = { eager: "Eager", plan: "This plan" };

export class Memory {
  constructor(app, budget) {
    this.app = app;
    this.budget = budget;
    this.data = null;
    this.side = "plan";
    this.showsAll = false;
    this.toggle = button(".disclosure", "Memory", () => budget.open(this.isOpen ? null : this));
    this.headline = h("span.muted");
    this.body = h(".memory");
  }

  forget() {
    this.data = this.turn = null;
    this.headline.textContent = "";
    this.body.inert = true;
  }

  setOpen(isOpen, delay) {
    this.isOpen = isOpen;
    this.toggle.setAttribute("aria-expanded", String(isOpen));
    this.body.hidden = this.headline.hidden = !isOpen;
    clearTimeout(this.timer);
    if (isOpen && !this.data) this.timer = setTimeout(() => this.load(), delay);
  }

  async load() {
    const turn = (this.turn = {});
    const data = await this.app.ask("memory", { card: this.budget.card }).catch(() => null);
    if (turn !== this.turn || !data) return;
    this.data = data;
    this.body.inert = false;
    this.draw();
  }

  choose(changes) {
    Object.assign(this, changes);
    this.draw();
  }

  draw() {
    const { data } = this;
    const { batch } = data;
    const fact = (name, text) => h("span", {}, h("span.muted", {}, `${name} `), text);
    const scale = scaleFor(Math.max(total(data.eager.peak), total(data.plan.peak)), data.capacity);
    this.headline.textContent = data.headline;
    refill(this.body,
      h(".budget-controls", {},
        cardChoice(data, (card) => this.budget.setCard(card)),
        fact("Capacity", `${size(data.capacity)} (${Math.round(data.capacity / 2 ** 30)} GiB)`),
        batch && [fact("Batch", batch.size.toLocaleString("en")), fact("Largest batch that fits", batch.largest)],
      ),
      noticeOf(data.notice),
      data.warnings.map((text) => h("p.warning", {}, text)),
      h(".charts", {}, Object.entries(SIDES).map(([side, title]) => chart(title, data[side], scale, data))),
      h(".keys", {}, h("span.muted", {}, "At the peak"), data.kinds.map((name, kind) => this.key(name, kind))),
      this.table(),
      data.notes.map((note) => h("p.muted", {}, note)),
    );
  }

  key(name, kind) {
    const sides = [this.data.eager, this.data.plan];
    const isEverHeld = sides.some(({ phases }) => phases.some(({ columns }) => columns.some((column) => column[kind])));
    const sizes = new Set(sides.map(({ peak }) => size(peak[kind])));
    return isEverHeld && h("span", {}, h(`span.dot.colour-${kind}`), `${name} `, h("b", {}, [...sizes].join(" → ")));
  }

  table() {
    const { alive, rest } = this.data[this.side];
    const columns = Object.entries({
      Tensors: (row) => h(row.op ? "button" : "span", { title: row.name }, h(`span.dot.colour-${this.data.kinds.indexOf(row.kind)}`), row.name),
      Size: (row) => size(row.bytes),
      Count: (row) => row.count.toLocaleString("en"),
      Kind: (row) => row.kind,
      Largest: (row) => row.largest,
      Line: (row) => [row.source, " ", h("code.muted", { title: row.code }, row.code)],
    });
    const line = (row) =>
      h("tr", row.op ? { onclick: () => this.jump(row.op) } : { "data-fixed": true },
        columns.map(([, text]) => h("td", {}, text(row))),
      );
    const tab = ([side, title]) => button(".tab", title, () => this.choose({ side }), { "aria-pressed": String(side === this.side) });
    const shown = this.showsAll ? alive : alive.slice(0, FIRST_ROWS);
    const more = alive.length - shown.length;
    return [
      h(".budget-controls", {}, h("span.muted", {}, "Alive at the peak"), h("span.budget-by", {}, Object.entries(SIDES).map(tab))),
      h(".groups", {}, h("table", {},
        h("thead", {}, h("tr", {}, columns.map(([title]) => h("th", {}, title)))),
        h("tbody", {}, shown.map(line)),
      )),
      more > 0 && button(".link", `Show ${more} more`, () => this.choose({ showsAll: true })),
      more === 0 && rest.count > 0 && h("p.muted", {}, `And ${size(rest.bytes)} in ${plural(rest.count, "more tensor")}.`),
    ];
  }

  async jump([graph, op]) {
    await this.app.jump({ type: "op", ops: [op] }, graph);
    this.app.stage.scrollIntoView({ block: "nearest" });
  }
}
