// Finds a partition by its id, and ops by name, kind, module, file and line, or the text of their line, in every graph.

import { h } from "./dom.js";

export class Search {
  constructor(app) {
    this.app = app;
    this.count = h("span.count", { "aria-live": "polite" });
    this.input = h("input", {
      type: "search",
      placeholder: "Find op, module, line or P3",
      "aria-label": "Find an op, a module, a line or a partition",
      spellcheck: "false",
      oninput: () => this.reset(),
      onkeydown: (event) => event.key === "Enter" && this.next(event.shiftKey ? -1 : 1),
    });
    this.element = h(".search", {}, this.input, this.count);
    this.reset();
  }

  focus() {
    this.input.focus();
    this.input.select();
  }

  reset() {
    this.current = null;
    this.count.textContent = "";
    this.app.setFound([]);
  }

  // The search goes on if it is what led to the other graph.
  leaveGraph() {
    if (this.current?.graph === this.app.overview.graph && this.jumping) this.app.setFound([]);
    else this.reset();
  }

  async next(step) {
    const { app } = this;
    const typed = this.input.value;
    const found = partitionsMatching(app, typed) ?? (await opsMatching(app, typed));
    if (typed !== this.input.value) return;
    if (!found.length) {
      this.count.textContent = typed.trim() ? "no match" : "";
      return;
    }
    const last = found.findIndex(({ graph, op }) => graph === this.current?.graph && op === this.current?.op);
    const position = last < 0 ? firstToShow(found, app.overview.graph) : (last + step + found.length) % found.length;
    const { graph, op, partition } = (this.current = found[position]);
    const isSpread = graph !== app.overview.graph || found.some((each) => each.graph !== graph);
    this.count.textContent = `${position + 1} of ${found.length}${isSpread ? `, in ${graph}` : ""}`;
    const jump = (this.jumping = {});
    await (op ? app.jump({ type: "op", ops: [op] }, graph) : app.jumpToPartition(partition, graph));
    if (jump !== this.jumping) return;
    this.jumping = null;
    if (this.current) app.setFound(found.filter((each) => each.op && each.graph === app.overview.graph).map((each) => each.op));
  }
}

// One in the graph on screen, unless only another graph has an op of just that name.
function firstToShow(found, shown) {
  const best = found.some((each) => each.isNamed) ? found.filter((each) => each.isNamed) : found;
  return found.indexOf(best.find((each) => each.graph === shown) ?? best[0]);
}

// `forward_1:mul` looks in that graph alone.
function graphsAndText(app, typed) {
  const graphs = Object.keys(app.overview.partitionCounts);
  const text = typed.trim().toLowerCase();
  const [, graph, rest] = text.match(/^(\w+)\s*:\s*(.*)$/) ?? [];
  return graphs.includes(graph) ? [[graph], rest] : [graphs, text];
}

function partitionsMatching(app, typed) {
  const [graphs, text] = graphsAndText(app, typed);
  const partition = Number(text.match(/^p(?:artition)?\s*(\d+)$/)?.[1]);
  const found = graphs.filter((graph) => partition < app.overview.partitionCounts[graph]).map((graph) => ({ graph, partition }));
  return found.length ? found : null;
}

// Exact matches if there are any, so that "h.1" does not bring "h.10". They come graph by graph.
export async function opsMatching(app, typed) {
  const [graphs, words] = graphsAndText(app, typed);
  const text = words.replace(/^torch\.ops\./, "");
  if (!text) return [];
  const line = text.match(/^(?:line\s*|:)?(\d+)$/)?.[1];
  const rows = (await Promise.all(graphs.map(async (graph) => rowsOf(graph, await app.index(graph))))).flat();
  const within = (dotted) => `.${dotted}.`.includes(`.${text}.`);
  const tests = [
    ([name, , , where]) => name === text || where === text || (line && where.endsWith(`:${line}`)),
    ([, target, module]) => within(target) || within(module),
    (fields) => fields.some((field) => field.includes(text)),
  ];
  const [named, akin, loose] = tests.map((test) => rows.filter((row) => test(row.fields)));
  const exact = [...new Set([...named, ...(line && named.length ? [] : akin)])];
  const found = (exact.length ? exact : loose).map(({ graph, op, fields }) => ({ graph, op, isNamed: fields[0] === text }));
  return graphs.flatMap((graph) => found.filter((each) => each.graph === graph));
}

function rowsOf(graph, index) {
  const viewsLast = index.ops.toSorted((a, b) => a[4] - b[4]); // or a module would open at its weight's transpose
  return viewsLast.map(([op, target, module, place]) => {
    const [where, code] = index.places[place] ?? ["", ""];
    return { graph, op, fields: [op, target, module, where, code].map((field) => field.toLowerCase()) };
  });
}
