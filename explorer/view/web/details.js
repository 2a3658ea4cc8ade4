// The Details tab: what is known about the selection.

import { button, fill, h, plural } from "./dom.js";
import { opsMatching } from "./search.js";
import { whatIfFor } from "./whatif.js";

const MAX_CHIPS = 60;

export async function detailsOf(app, selection) {
  if (!selection) return introduction(app);
  const kinds = { op: opDetails, pair: pairDetails, partition: partitionDetails, ops: listDetails, end: endDetails };
  return kinds[selection.type](app, selection);
}

export function opChip(app, name, graph) {
  return button(".chip", name, () => app.jump({ type: "op", ops: [name] }, graph));
}

export function opChips(app, names) {
  const more = names.length - MAX_CHIPS;
  const chips = names.slice(0, MAX_CHIPS).map((name) => opChip(app, name));
  return h(".chips", {}, chips, more > 0 && h("span.muted", {}, `and ${more.toLocaleString("en")} more`));
}

export function partitionChip(app, id) {
  const selection = app.partitionSelection(id);
  return button(".chip.fused", `P${id}`, () => app.jump(selection));
}

export function sentences(text) {
  return `${text} `.split(/(?<=\. )/).map((sentence) => h("p.reason", {}, sentence));
}

// In a saved page, the call that gives an answer which it lacks, and a way to one that it has for another layer.
export function notStored(app, { call, alike }) {
  const show = () => app.jump({ type: alike.length > 1 ? "pair" : "op", ops: alike });
  return [
    call && h("pre.expression", {}, call),
    alike && h("p.reason", {}, "It does hold the answer for ", button(".link", alike.join(" and "), show), ", from the same source."),
  ];
}

function facts(rows) {
  const shown = rows.filter(([, value]) => value && value.length !== 0);
  return h("dl.facts", {}, shown.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

function introduction(app) {
  const [cut] = app.overview.cuts;
  const { hasRules, labels } = app.overview.graphFuser;
  return [
    h("h4", {}, app.source.isOpen ? "Ask the source" : "Ask the graph"),
    app.source.isOpen ? sourceTips() : h("ul.tips", {},
      h("li", {}, h("b", {}, "Click an op"), hasRules ? " to see why it fused or stayed eager." : " to see where it runs, and why."),
      h("li", {}, h("b", {}, "Shift-click another"), " to see what keeps the two apart."),
      labels.group && h("li", {}, h("b", {}, `Click a ${labels.group}`), " for its primitives and code."),
      h("li", {}, h("b", {}, "Drag"), " to pan. Once the graph is clicked, the wheel zooms and the arrow keys move."),
    ),
    cut && [h("h4", {}, "The costliest cut"), cutButton(app, cut)],
  ];
}

function sourceTips() {
  return h("ul.tips", {},
    h("li", {}, h("b", {}, "Click a line"), " for its ops, or a mark beside it for the kernel that it lands in. Lines with the same mark are fused."),
    h("li", {}, h("b", {}, "Click a cut"), ", or shift-click a second line, to see what keeps two apart."),
    h("li", {}, h("b", {}, "Times"), " add up over every layer that runs a line. A fused kernel's is shared among its lines."),
  );
}

export function cutButton(app, cut) {
  const head = h(".row", {}, h("code", {}, `${cut.producer} → ${cut.consumer}`), h("b", {}, cut.size));
  const selection = app.cutSelection([cut.producer, cut.consumer]);
  const select = () => app.jump(selection, undefined, true);
  return button(".entry", [head, h(".muted", {}, cut.tensor), h("div", {}, cut.reason)], select, {
    "aria-current": app.selection?.ops.join() === selection.ops.join() && "true",
  });
}

// The search starts only when its place is shown, which is when `remedy` is called.
function withRemedy(app, ops, place, details) {
  return Object.assign(details, { remedy: () => fill(place, app.remedy.of(ops)) });
}

async function opDetails(app, { ops: [name] }) {
  const [op, answer] = await Promise.all([app.ask("op", { name }), app.ask("placement", { name })]);
  const remedy = h("div");
  const { hasRules, labels } = app.overview.graphFuser;
  const where = answer.partitions.map((id) => (id === null ? labels.leftover && h("span.pill", {}, labels.leftover) : partitionChip(app, id)));
  const shares = answer.shares.map(([id, names]) => h("div", {}, `${id === null ? labels.outside : `P${id}`}: ${names}`));
  const details = [
    h(".heading", {}, h("h3", {}, name), h(`span.pill.${op.support}`, {}, op.supportName), where),
    sentences(answer.text),
    remedy,
    facts([
      ["Op", h("code", {}, op.target)],
      ["Takes", op.takes.map((spec) => h("div", {}, h("code", {}, spec)))],
      ["Gives", op.gives.map((spec) => h("div", {}, h("code", {}, spec)))],
      ["Becomes", shares.length ? shares : op.primitives],
      ["Module", op.module],
      [op.forward?.role, op.forward && (op.forward.exists ? opChip(app, op.forward.name, app.overview.forward) : op.forward.name)],
      ["Saved", op.isSaved && "for backward"],
    ]),
    op.source && source(app, op.source),
    h("h4", {}, "Why not fused with…"),
    otherOp(app, name, op.neighbours),
    app.backend.isLive && hasRules && whatIfFor(app, op),
  ];
  return answer.partitions.every((id) => id === null) ? withRemedy(app, [name], remedy, details) : details;
}

function otherOp(app, name, neighbours) {
  const ask = (other) => app.jump({ type: "pair", ops: [name, other] });
  const input = h("input", { type: "text", placeholder: "another op", "aria-label": "Why not fused with", size: 11 });
  input.addEventListener("input", () => input.setCustomValidity(""));
  input.addEventListener("keydown", async (event) => {
    if (event.key !== "Enter") return;
    const { graph } = app.overview;
    const others = (await opsMatching(app, input.value)).filter((found) => found.graph !== graph || found.op !== name);
    const other = others.find((found) => found.graph === graph);
    const elsewhere = others[0] && `${others[0].op} is in ${others[0].graph}, and ops of different graphs never fuse.`;
    input.setCustomValidity(other ? "" : (elsewhere ?? "No other op matches."));
    if (input.reportValidity()) ask(other.op);
  });
  return h(".chips", {}, neighbours.map((other) => button(".chip", other, () => ask(other))), input);
}

function source(app, { place, title, lines }) {
  const selectLine = async (number, at) => {
    const ops = (await app.index()).ops.filter((op) => op[3] === at).map(([name]) => name);
    app.jump({ type: "ops", ops, title: `${title}:${number}`, source: { place: at, title, lines } });
  };
  const rows = lines.map(([number, text, at]) => {
    const cells = [h("span.number", {}, String(number)), h("span", {}, text)];
    if (at === null) return h(".code-line", {}, cells);
    const properties = { title: "Select the ops of this line", "aria-current": at === place && "true" };
    return button(".code-line", cells, () => selectLine(number, at), properties);
  });
  const current = lines.find(([, , at]) => at === place);
  return [h("h4", {}, `${title}:${current[0]}`), current[1] && h(".source", {}, h("div", {}, rows))];
}

async function pairDetails(app, { ops }) {
  const answer = await app.ask("why", { ops });
  const verdict = h(answer.together ? "span.pill.fused" : "span.pill.apart", {}, answer.together ? "fused" : "apart");
  const remedy = h("div");
  const details = [
    h(".heading", {}, opChip(app, ops[0]), "and", opChip(app, ops[1]), !answer.call && verdict),
    sentences(answer.text),
    notStored(app, answer),
    remedy,
    answer.path.length > 0 && [h("h4", {}, "The path between them"), opChips(app, answer.path)],
  ];
  details.path = answer.path;
  return answer.together ? details : withRemedy(app, ops, remedy, details);
}

async function partitionDetails(app, selection) {
  const id = app.partitionOf(selection);
  if (id === undefined) return listDetails(app, { ops: selection.ops, title: "Now eager" });
  const details = await app.ask("partition", { id });
  const open = (view) => button(".button", view, () => app.code.show(selection, view));
  return [
    h(".heading", {}, h("h3", {}, `P${id}`), h("span.muted", {}, details.size),
      details.error && h("span.pill.apart", {}, "⚠ fell back to eager")),
    details.error && h("pre.error", {}, details.error),
    h(".chips", {}, details.views.map(open)),
    facts(details.facts),
    h("h4", {}, "Ops"),
    opChips(app, details.ops),
    details.cuts.length > 0 && [h("h4", {}, "Where it is cut"), details.cuts.map((cut) => cutButton(app, cut))],
  ];
}

function listDetails(app, { key, ops, title, path, source: lines }) {
  const module = app.graph.item(key); // the rules decide which partitions it holds
  const inside = module && app.graph.within(module);
  if (inside) ops = [...new Set(inside.flatMap((item) => item.ops))];
  const ids = inside ? inside.flatMap((item) => item.partitions) : app.partitionsWith(ops).map((row) => row.id);
  const partitions = [...new Set(ids)].sort((a, b) => a - b);
  return [
    h(".heading", {}, h("h3", {}, title), h("span.muted", {}, plural(ops.length, "op"))),
    path && h(".path-to-open", {}, h("code", {}, path)),
    lines && source(app, lines),
    partitions.length > 0 && [
      h("h4", {}, "Partitions"),
      h(".chips", {}, partitions.slice(0, MAX_CHIPS).map((id) => partitionChip(app, id))),
    ],
    h("h4", {}, "Ops"),
    opChips(app, ops),
  ];
}

function endDetails(app, { title, hint }) {
  return [h(".heading", {}, h("h3", {}, title)), hint.split("\n").map((line) => h("p", {}, line))];
}
