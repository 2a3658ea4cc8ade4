// The Partitions, Cuts and Saved tabs.

import { cutButton, opChip } from "./details.js";
import { button, h, plural } from "./dom.js";

const MAX_ROWS = 300;
const FIRST_ROWS = 20;
const REST_DELAY = 200; // milliseconds

export function partitionsTab(app) {
  const { partitions } = app.overview;
  if (!partitions.length) return h("p.muted", {}, `${noGroups(app.overview.graphFuser)}. Click an op to see why.`);
  const columns = [
    ["Id", "id", (row) => `P${row.id}${row.fellBack ? " ⚠" : ""}`],
    ["Holds", "kinds", (row) => [h("div", {}, row.kinds), h(".muted", {}, row.module)]],
    ["Ops", "count", (row) => String(row.count)],
    ["Saves", "saves", (row) => row.savesText, "Predicted memory traffic that fusing removes"],
    app.overview.measured && ["Time", "seconds", (row) => row.secondsText, app.overview.measured],
  ].filter(Boolean);
  const { key, sign } = app.order;
  const sorted = partitions.toSorted((a, b) => sign * (a[key] > b[key] ? 1 : a[key] < b[key] ? -1 : 0));
  const head = columns.map(([title, name, , help]) => {
    const sort = () => {
      app.order = { key: name, sign: name === key ? -sign : name === "id" || name === "kinds" ? 1 : -1 };
      app.showTab();
    };
    const direction = name === key && (sign > 0 ? "ascending" : "descending");
    return h("th", { "aria-sort": direction, title: help }, button("", title, sort));
  });
  const selected = app.selection && app.partitionOf(app.selection);
  const rowOf = (row) => {
    const cells = columns.map(([, name, text]) => h("td", {}, name === "id" ? h("button", {}, text(row)) : text(row)));
    const isSelected = row.id === selected;
    return h("tr", { onclick: () => app.jumpToPartition(row.id, undefined, true), "aria-current": isSelected && "true" }, cells);
  };
  // Laying out every row takes longer than all the rest of a toggle, so those out of sight come after the paint.
  const first = app.isScrolled ? MAX_ROWS : FIRST_ROWS;
  const body = h("tbody", {}, sorted.slice(0, first).map(rowOf));
  setTimeout(() => body.isConnected && body.append(...sorted.slice(first, MAX_ROWS).map(rowOf)), REST_DELAY);
  return [h("table.table", {}, h("thead", {}, h("tr", {}, head)), body), rest(MAX_ROWS, sorted.length)];
}

export function cutsTab(app) {
  const { cuts, cutCount } = app.overview;
  if (!cuts.length) return h("p.muted", {}, "No tensor passes between a partition and another op.");
  return [
    h("p.muted", {}, `${plural(cutCount, "edge")} between a partition and another op, largest first.`),
    cuts.map((cut) => cutButton(app, cut)),
    rest(cuts.length, cutCount),
  ];
}

export function savedTab(app) {
  const { summary, tensors, count } = app.overview.saved;
  const rows = tensors.map(({ name, op, spec, size }) =>
    h("tr", {}, h("td", {}, op ? opChip(app, op, app.overview.forward) : name), h("td", {}, spec), h("td", {}, size)),
  );
  return [h("p", {}, summary), h("table.table.saved-table", {}, h("tbody", {}, rows)), rest(rows.length, count)];
}

function rest(shown, total) {
  return total > shown && h("p.muted", {}, `The first ${shown} of ${total.toLocaleString("en")}.`);
}

function noGroups({ hasRules, labels }) {
  if (hasRules) return "These rules form no partition";
  return labels.group ? `${labels.title} generates no ${labels.group}` : "These ops are not compiled";
}
