// Finds a partition by its id, and ops by name, kind, module, file and line, or the text of their line.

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

  reset() {
    this.position = null;
    this.count.textContent = "";
    this.app.setFound([]);
  }

  async next(step) {
    const partition = this.app.overview.partitions[Number(this.input.value.match(/^\s*p(?:artition)?\s*(\d+)\s*$/i)?.[1])];
    if (partition) return this.app.jumpToPartition(partition.id);
    const found = matches(await this.app.index(), this.input.value);
    this.app.setFound(found);
    if (!found.length) {
      this.count.textContent = this.input.value.trim() ? "no match" : "";
      return;
    }
    this.position = this.position === null ? 0 : (this.position + step + found.length) % found.length;
    this.count.textContent = `${this.position + 1} of ${found.length}`;
    await this.app.jump({ type: "op", ops: [found[this.position]] });
  }
}

// Exact matches if there are any, so that "h.1" does not bring "h.10".
export function matches(index, typed) {
  const text = typed.trim().toLowerCase().replace(/^torch\.ops\./, "");
  if (!text) return [];
  const line = text.match(/^(?:line\s*|:)?(\d+)$/)?.[1];
  const viewsLast = index.ops.toSorted((a, b) => a[4] - b[4]); // or a module would open at its weight's transpose
  const rows = viewsLast.map(([name, target, module, place]) => {
    const [where, code] = index.places[place] ?? ["", ""];
    return { name, fields: [name, target, module, where, code].map((field) => field.toLowerCase()) };
  });
  const within = (dotted) => `.${dotted}.`.includes(`.${text}.`);
  const tests = [
    ([name, , , where]) => name === text || where === text || (line && where.endsWith(`:${line}`)),
    ([, target, module]) => within(target) || within(module),
    (fields) => fields.some((field) => field.includes(text)),
  ];
  const [named, akin, loose] = tests.map((test) => rows.filter((row) => test(row.fields)).map((row) => row.name));
  const exact = [...new Set([...named, ...(line && named.length ? [] : akin)])];
  return exact.length ? exact : loose;
}
