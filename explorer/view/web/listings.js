// The Source view's table: each function's lines, with their groups, cuts and times.

import { duration } from "./budget.js";
import { button, h, plural } from "./dom.js";

const WHOLE = 0; // the ids that rows.py keeps for the whole call, and for work with no line
const NO_LINE = 1;
const MAX_MARKS = 3;
const MAX_CUTS = 2;
const MAX_NAMED = 3;

function few(names) {
  const more = names.length - MAX_NAMED;
  return more > 1 ? `${names.slice(0, MAX_NAMED).join(", ")} and ${more} more` : names.join(", ");
}

function timeText(seconds) {
  if (!seconds) return "";
  return seconds < 1e-7 ? "<0.1 µs" : duration(seconds < 1e-6 ? Number(seconds.toPrecision(2)) : seconds);
}

export class Listings {
  constructor(view, data) {
    this.view = view;
    this.app = view.app;
    this.data = data;
    this.graph = null;
    this.passes = data.columns.some(({ times }) => times[WHOLE]?.[1]) ? ["forward", "backward"] : ["forward"];
    this.eager = data.columns[0];
    this.plan = data.columns[1];
    this.columns = data.columns.toSorted((a, b) => Number(b.title === this.eager.title) - Number(a.title === this.eager.title));
    const rows = data.text.listings.flatMap((listing) => listing.rows);
    this.layers = {}; // the ids of a line's layers, by its own
    for (const { id, line } of rows.filter((row) => row.line)) (this.layers[line] ??= []).push(id);
    this.longest = Math.max(...rows.filter((row) => row.kind !== "call").map((row) => this.seconds(row.id)));
    this.elements = new Map();
    this.chips = [];
    this.cutButtons = [];
  }

  get pass() {
    return this.graph.startsWith("backward") ? 1 : 0;
  }

  seconds(id, column = this.plan) {
    const [forward, backward] = column.times[id] ?? [0, 0];
    return forward + backward;
  }

  opsOf(id, graph) {
    return [id, ...(this.layers[id] ?? [])].flatMap((each) => this.data.text.ops[graph]?.[each] ?? []);
  }

  table(pointed, isByCost) {
    this.graph = this.app.overview.graph;
    this.elements.clear();
    this.chips = [];
    this.cutButtons = [];
    const { listings } = this.data.text;
    const cost = ({ id }) => this.seconds(id, this.eager); // eager's, so that a toggle moves no listing
    const ordered = isByCost ? listings.toSorted((a, b) => cost(b) - cost(a)) : listings;
    const isPointed = (listing, row) => listing.file === pointed?.file && row.number === pointed?.line;
    const isListed = pointed && listings.some((listing) => listing.rows.some((row) => isPointed(listing, row)));
    const hasNoLine = this.columns.some(({ times }) => times[NO_LINE]?.some(Boolean));
    return h("table.listings", { "data-columns": this.columns.length },
      this.head(),
      pointed && !isListed && this.listing({ ...pointed, id: null, name: pointed.title, rows: [{ kind: "line", number: pointed.line, html: pointed.html }] }, isPointed),
      ordered.map((listing) => this.listing(listing, isPointed)),
      hasNoLine && h("tbody", {}, h("tr.title", {},
        h("th", { colspan: 3 }, "No source line ", h("span.muted", {}, "such as checks of values, and copies back to inputs")),
        this.times(NO_LINE),
      )),
    );
  }

  head() {
    const passes = () => this.cell(this.passes.map((name) => h("span", {}, name)));
    const title = ({ title, provenance, method }) =>
      h("th.side-title", { scope: "col", title: method }, title, " ", h("span.muted", {}, provenance));
    return h("thead", {},
      h("tr", {}, h("td", { colspan: 3 }), this.columns.map(title)),
      this.passes.length > 1 && h("tr.passes", {}, h("td", { colspan: 3 }), this.columns.map(passes)),
      h("tr.whole", {}, h("th", { colspan: 3, scope: "row" }, "One call"), this.times(WHOLE)),
    );
  }

  cell(passes) {
    return h("td.seconds", {}, passes && h("div", {}, passes));
  }

  times(id) {
    const time = ({ times, slow }, pass) => {
      const title = slow?.[`${id} ${pass}`];
      return h(title ? "span.warning" : "span", { title }, title && "⚠ ", timeText(times[id][pass]));
    };
    return this.columns.map((column) => this.cell(column.times[id]?.some(Boolean) && this.passes.map((_, pass) => time(column, pass))));
  }

  listing(listing, isPointed) {
    const { id, name, title, path, modules = [], note } = listing;
    const heading = h("tr.title", {},
      h("th", { colspan: 3, scope: "rowgroup" },
        h("code", {}, name), " ",
        title !== name && h("span.muted", { title: path }, title), " ",
        modules.slice(0, MAX_NAMED).map((module) => h("span.modules", {}, module)),
        modules.length > MAX_NAMED && h("span.modules", { title: modules.join("\n") }, `and ${modules.length - MAX_NAMED} more`),
        note && h(".warning", {}, note),
      ),
      this.times(id),
    );
    this.elements.set(id, heading);
    const kinds = {
      line: (row) => this.line(listing, row, isPointed(listing, row)),
      layer: (row) => this.layer(row),
      call: (row) => this.call(row),
      cuts: (row) => this.cuts(row.of),
      break: ({ text }) => this.wide("tr.graph-break", h("span", { title: text }, h("b", {}, "graph break "), text)),
      gap: () => h("tr.gap", {}, h("td"), h("td.number", {}, "⋮"), h("td"), this.times(null)),
    };
    return h("tbody", {}, heading, listing.rows.map((row) => kinds[row.kind](row)));
  }

  wide(selector, ...content) {
    return h(selector, {}, h("td"), h("td", { colspan: 2 + this.columns.length }, h("div", {}, content)));
  }

  line(listing, { id, number, html }, isPointed) {
    const code = h("span.code");
    code.innerHTML = html; // escaped by Pygments
    for (const token of code.querySelectorAll("span")) {
      if (token.textContent === "." && token.previousSibling?.textContent !== "self") token.before(h("wbr"));
      if (token.textContent.endsWith("(")) token.after(h("wbr"));
    }
    const indent = code.textContent.search(/\S|$/) + 4;
    code.style.cssText = `padding-left: ${indent}ch; text-indent: -${indent}ch`; // a long line wraps under its start
    const place = { id, title: `${listing.title}:${number}`, path: `${listing.path}:${number}` };
    const hasOps = this.graphOf(id);
    const label = hasOps && !code.textContent.trim() ? h("span.muted", {}, few(this.opsOf(id, hasOps))) : code;
    return this.row(`tr${isPointed ? ".pointed" : ""}`, place, String(number), label);
  }

  layer({ id, line, text, layer, path, modules }) {
    const label = h("span.part-name", {}, text, " ", h("span.muted", {}, layer));
    return this.row(line ? "tr.part" : "tr", { id, title: few(modules), path }, "", label);
  }

  row(selector, place, number, label) {
    const { id } = place;
    const hasOps = this.graphOf(id);
    const content = hasOps ? button("", label, (event) => this.select(place, event.shiftKey)) : label;
    const cell = h("td.text", {}, content);
    cell.style.setProperty("--share", `${(100 * this.seconds(id)) / this.longest || 0}%`);
    const element = h(hasOps ? `${selector}.has-ops` : selector, {}, this.groups(id), h("td.number", {}, number), cell, this.times(id));
    if (id) this.elements.set(id, element);
    return element;
  }

  call({ id, text, callee }) {
    const go = () => this.view.scrollTo(this.elements.get(callee), 0);
    const link = button(".link.part-name", text, go, { title: "Go to its listing. These times are of all that it runs" });
    return h("tr.part.call", {}, h("td"), h("td"), h("td.text", {}, link), this.times(id));
  }

  groups(id) {
    const marks = this.data.marks[this.pass].groups[id] ?? [];
    const more = marks.slice(MAX_MARKS);
    const rest = more.length > 0 && h("span.muted", { title: more.map((mark) => this.nameOf(mark)).join(", ") }, `+${more.length}`);
    return h("td.groups", {}, h("div", {}, marks.slice(0, MAX_MARKS).map((mark) => this.chip(mark)), rest));
  }

  // Every graph numbers its partitions from 0, so those of `forward_2` are written 2·P0.
  nameOf({ graph, name, members }, member = members[0]) {
    const number = graph.match(/_(\d+)$/)?.[1];
    return name ?? `${number ? `${number}·` : ""}P${member}`;
  }

  chip(mark) {
    const { graph, name, holds, members } = mark;
    const { app } = this;
    const names = few(members.map((member) => (name ? member : `P${member}`)));
    const title = `${names} in ${graph}: ${holds}${members.length > 1 ? `\n${plural(members.length, "group")} like it` : ""}`;
    const select = () => (name ? app.jump({ type: "op", ops: [chip.member] }, graph) : app.jumpToPartition(chip.member, graph));
    const chip = { mark, member: members[0], element: button(name ? ".chip" : ".chip.fused", this.nameOf(mark), select, { title }) };
    this.chips.push(chip);
    return chip.element;
  }

  cuts(id) {
    const cuts = this.data.marks[this.pass].cuts[id];
    if (!cuts) return null;
    const entry = ({ graph, ops, size, tensor, to }) => {
      const select = () => this.app.jump(this.app.cutSelection(ops), graph);
      const element = button("", [h("b", {}, size), ` to ${few(to)}`], select, { title: `${tensor} goes through memory. Click for why` });
      this.cutButtons.push({ element, graph, ops });
      return element;
    };
    const more = cuts.length - MAX_CUTS;
    return this.wide("tr.cuts", "cut", cuts.slice(0, MAX_CUTS).map(entry), more > 0 && `and ${more} smaller`);
  }

  // The graph on screen if the row has ops there, and else one of the same pass, and else any.
  graphOf(id) {
    const graphs = id ? Object.keys(this.data.text.ops).filter((graph) => this.opsOf(id, graph).length) : [];
    const isAlike = (graph) => graph.startsWith("backward") === Boolean(this.pass);
    return graphs.includes(this.graph) ? this.graph : (graphs.find(isAlike) ?? graphs[0]);
  }

  // With Shift, asks about the two ops at which the selected row meets this one.
  select({ id, title, path }, isSecond) {
    const { selection } = this.app;
    const graph = this.graphOf(id);
    const ops = this.opsOf(id, graph);
    if (isSecond && selection?.ops.length && graph === this.graph) {
      const [own, others] = [new Set(ops), new Set(selection.ops)];
      const joins = ([a, b]) => (own.has(a) && others.has(b)) || (others.has(a) && own.has(b));
      const pair = Object.values(this.data.text.links[graph]).find(joins) ?? [selection.ops[0], ops[0]];
      return this.app.jump(this.app.cutSelection(pair), graph);
    }
    return this.app.jump(ops.length > 1 ? { type: "ops", ops, title, path } : { type: "op", ops }, graph);
  }

  // Gives the marked rows, in the order of their ops.
  mark(selection) {
    const { app, graph } = this;
    const partition = selection ? app.partitionOf(selection) : undefined;
    const ops = partition === undefined ? (selection?.ops ?? []) : app.overview.partitions[partition].ops;
    const chosen = new Set(ops);
    const rowOf = new Map(Object.entries(this.data.text.ops[graph] ?? {}).flatMap(([id, own]) => own.map((op) => [op, Number(id)])));
    const ids = new Set(ops.map((op) => rowOf.get(op)));
    for (const [id, element] of this.elements) element.ariaCurrent = ids.has(id) ? "true" : null;
    for (const chip of this.chips) {
      const { mark, element } = chip;
      const isChosen = (member) => mark.graph === graph && (mark.name ? selection?.type !== "ops" && chosen.has(member) : member === partition);
      chip.member = mark.members.find(isChosen) ?? mark.members[0];
      element.textContent = this.nameOf(mark, chip.member);
      element.ariaPressed = String(isChosen(chip.member));
    }
    for (const cut of this.cutButtons) {
      cut.element.ariaPressed = String(cut.graph === graph && [...new Set(cut.ops)].join() === ops.join());
    }
    return [...ids].flatMap((id) => this.elements.get(id) ?? []);
  }
}
