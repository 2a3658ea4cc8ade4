// The time budget under the graph: a bar for eager and one for the plan, the groups in them, and shading by time.
// The Memory tab shares its place and its card.

import { button, cardChoice, fill, h, noticeOf, plural, refill } from "./dom.js";
import { Memory } from "./memory.js";

const FIRST_ROWS = 8;
const MAX_ROWS = 300;
const SETTLED = 250; // milliseconds: a toggle paints before its budget is worked out
const SIDES = { eager: "Eager", plan: "This plan" };

export function duration(seconds) {
  const [value, unit] = seconds >= 0.9995 ? [seconds, "s"] : seconds >= 999.5e-6 ? [seconds * 1e3, "ms"] : [seconds * 1e6, "µs"];
  return `${Number(value.toPrecision(3))} ${unit}`;
}

const sum = (rows, time = "predicted") => rows.reduce((total, row) => total + (row[time] ?? 0), 0);

export class Budget {
  constructor(app) {
    this.app = app;
    this.card = null;
    this.data = null;
    this.by = "kind";
    this.side = "plan";
    this.part = null;
    this.limit = FIRST_ROWS;
    this.toggle = button(".disclosure", "Time budget", () => this.open(this.isOpen ? null : this));
    this.memory = new Memory(app, this);
    this.headline = h("span.muted");
    this.body = h(".budget-body");
    this.element = h("section.budget", {},
      h(".budget-head", {}, this.toggle, this.memory.toggle, this.headline, this.memory.headline),
      this.body, this.memory.body,
    );
  }

  // A small graph starts with it shut, so that a learner's first screen stays plain.
  update(overview, hasNewAnswers) {
    if (hasNewAnswers) {
      this.data = this.turn = null;
      this.headline.textContent = "";
      this.body.inert = true;
      this.memory.forget();
    }
    const isPlain = overview.isSmall && !overview.sequence;
    if (this.opened === undefined) {
      this.opened = isPlain ? null : this;
      this.memory.toggle.hidden = isPlain && !overview.saved;
    }
    this.open(this.opened, SETTLED);
  }

  // `tab` is this, the Memory tab, or null for neither.
  open(tab, delay = 0) {
    this.opened = tab;
    this.isOpen = tab === this;
    this.toggle.setAttribute("aria-expanded", String(this.isOpen));
    this.body.hidden = this.headline.hidden = !this.isOpen;
    if (tab) this.memory.toggle.hidden = false;
    this.memory.setOpen(tab === this.memory, delay);
    this.app.toolbar.offerShade(Boolean(tab || this.app.overview.measured));
    clearTimeout(this.timer);
    if (this.data) this.shade();
    else this.timer = setTimeout(() => this.load(), delay);
  }

  async load() {
    if (!this.isOpen && !this.app.toolbar.isShaded) return;
    const turn = (this.turn = {});
    const data = await this.app.ask("budget", { card: this.card }).catch(() => null);
    if (turn !== this.turn || !data) return;
    this.data = data;
    this.body.inert = false;
    this.draw();
    this.shade();
  }

  setCard(card) {
    this.card = card;
    if (!this.isOpen) this.data = null;
    this.memory.data = null;
    this.load();
    if (this.memory.isOpen) this.memory.load();
    this.app.source.update();
    if (this.app.tab === "Advice") this.app.showTab();
  }

  choose(changes) {
    Object.assign(this, { part: null, limit: FIRST_ROWS }, changes);
    this.draw();
  }

  get rows() {
    return this.data[this.side].filter((row) => this.part === null || row[this.by] === this.part);
  }

  get names() {
    return this.by === "kind" ? this.data.kinds : this.data.places;
  }

  draw() {
    const { data } = this;
    if (!(this.part in this.names)) this.part = null;
    const by = (value, text) => button(".tab", text, () => this.choose({ by: value }), { "aria-pressed": String(value === this.by) });
    this.headline.textContent = data.headline;
    refill(this.body,
      h(".budget-controls", {},
        cardChoice(data, (card) => this.setCard(card)),
        h("span.budget-by", {}, by("kind", "By kind"), by("place", `By ${data.placeTitle}`)),
        data.facts.map(([name, text]) => h("span", {}, h("span.muted", {}, `${name} `), text)),
      ),
      noticeOf(data.notice),
      h(".bars", {}, Object.keys(SIDES).map((side) => this.bar(side))),
      h(".keys", {}, this.names.map((name, part) => this.key(name, part))),
      this.table(),
      data.notes.map((note) => h("p.muted", {}, note)),
    );
  }

  // Shows a part's groups, and marks those that are in the graph on screen.
  pick(side, part) {
    this.choose({ side, part: side === this.side && part === this.part ? null : part });
    const here = this.part === null ? [] : this.rows.filter((row) => row.graph === this.app.overview.graph);
    this.app.setFound(here.flatMap((row) => row.ops));
  }

  bar(side) {
    const rows = this.data[side];
    const longest = Math.max(sum(this.data.eager), sum(this.data.plan));
    const parts = this.names.map((name, part) => {
      const seconds = sum(rows.filter((row) => row[this.by] === part));
      if (!seconds) return null;
      const label = `${SIDES[side]}, ${name}: ${duration(seconds)}`;
      const segment = button(`.segment.colour-${part}`, h("span", {}, h("span", {}, name), duration(seconds)), () => this.pick(side, part), {
        title: label, "aria-label": label, "aria-pressed": String(side === this.side && part === this.part),
      });
      segment.style.width = `${(100 * seconds) / longest}%`;
      return segment;
    });
    const whole = button(".link", SIDES[side], () => this.pick(side, null), { title: "List all of its groups" });
    return [whole, h(".bar", {}, parts), h("b", {}, duration(sum(rows)))];
  }

  key(name, part) {
    const sides = ["plan", "eager"].filter((side) => this.data[side].some((row) => row[this.by] === part));
    const pick = () => this.pick(sides.includes(this.side) ? this.side : sides[0], part);
    return sides.length > 0 && button("", [h(`span.dot.colour-${part}`), name], pick);
  }

  table() {
    const { rows, data } = this;
    const measured = this.side === "plan" ? data.measured : data.eagerMeasured;
    const hasGraphs = new Set(data.eager.map((row) => row.graph)).size > 1;
    const columns = Object.entries({
      Group: (row) => [h("button", {}, h(`span.dot.colour-${row[this.by]}`), row.name), " ", h("span.muted", {}, row.holds)],
      Predicted: (row) => duration(row.predicted),
      ...(measured && { [this.side === "plan" ? data.measuredColumn : "Measured"]: (row) => (row.measured === null ? "" : duration(row.measured)) }),
      ...(hasGraphs && { Graph: (row) => row.graph }),
      Line: (row) => row.source,
    });
    const line = (row) => h("tr", { onclick: () => this.jump(row) }, columns.map(([, text]) => h("td", {}, text(row))));
    const what = `${SIDES[this.side]}${this.part === null ? "" : `, ${this.names[this.part]}`}: ${plural(rows.length, "group")}`;
    const times = `${duration(sum(rows))} predicted for the ${data.card}${measured ? `; ${duration(sum(rows, "measured"))} of ${measured}` : ""}`;
    const more = Math.min(rows.length, MAX_ROWS) - this.limit;
    return [
      h("p.muted", {}, `${what}, ${times}.`),
      h(".groups", {}, h("table", {},
        h("thead", {}, h("tr", {}, columns.map(([title]) => h("th", {}, title)))),
        h("tbody", {}, rows.slice(0, this.limit).map(line)),
      )),
      more > 0 && button(".link", `Show ${more} more`, () => this.choose({ part: this.part, limit: MAX_ROWS })),
    ];
  }

  async jump({ graph, ops, partition, name }) {
    const { app } = this;
    if (!ops.length) return;
    const selection = { type: ops.length > 1 ? "ops" : "op", ops, title: name };
    await (partition === null ? app.jump(selection, graph) : app.jumpToPartition(partition, graph));
    app.stage.scrollIntoView({ block: "nearest" });
  }

  // By measured time after a run, and by predicted time before one.
  shade() {
    const { app, data } = this;
    if (!app.toolbar.isShaded) return;
    if (!data) return void this.load();
    const time = data.measured ? "measured" : "predicted";
    const rows = data.plan.filter((row) => row.graph === app.overview.graph);
    const byKey = new Map(rows.map((row) => [row.partition ?? row.ops[0], row]));
    const keys = (item) => {
      if (item.kind === "partition") return [item.partition];
      return item.partition === null ? [...item.partitions, ...item.ops] : [];
    };
    const times = app.graph.items.map((item) => sum(keys(item).flatMap((key) => byKey.get(key) ?? []), time));
    const longest = Math.max(...times);
    app.graph.items.forEach((item, at) => {
      for (const element of [item.element, item.heading].filter(Boolean)) {
        element.classList.toggle("fx-timed", times[at] > 0);
        element.style.setProperty("--heat", (times[at] / longest).toFixed(2));
      }
    });
    const key = app.legend.querySelector(".fx-key-heat");
    fill(key, key.firstChild, data.measured ?? `kernel time predicted for the ${data.card}`);
  }
}
