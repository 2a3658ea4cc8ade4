// The Compare tab: the plan on screen beside the one before it, after a change of fuser or of Inductor's options.

import { button, h, plural } from "./dom.js";

export function compareTab(app) {
  const { titles, tables, linesTitle, lines, moreLines, cutsTitle, count, differences } = app.overview.comparison;
  const show = ({ place, graph, ops }) => () => ops.length > 0 && app.jump({ type: "ops", ops, title: place }, graph, true);
  const table = ([title, rows]) => [
    h("p", {}, h("b", {}, title)),
    h(".totals", {}, rows.map(([name, values, change]) => [h(".muted", {}, name), h("div", {}, `${values} (${change})`)])),
  ];
  const line = (found) =>
    button(".entry", [h("b", {}, found.place), h(".muted", {}, found.change), found.text && h("code", {}, found.text)], show(found));
  const side = (name, groups, hidden) => [
    h("b", {}, name),
    h("div", {}, groups.map((text) => h("div", {}, h("code", {}, text))),
      groups.length === 0 && "nothing", hidden > 0 && h(".muted", {}, `and ${hidden} more`)),
  ];
  const difference = (found) => [
    button(".entry", [h("b", {}, found.place), h(".muted", {}, found.change), h("div", {}, found.reason)], show(found)),
    h("details.compared-ops", {},
      h("summary.muted", {}, "Ops"),
      h(".sides", {}, side("a", found.groups[0], found.hidden[0]), side("b", found.groups[1], found.hidden[1])),
      found.cuts.map((cut) => h("div", {}, cut)),
    ),
  ];
  return [
    tables.map(table),
    h(".sides.muted", {}, h("b", {}, "a"), `Before, ${titles[0]}`, h("b", {}, "b"), `Now, ${titles[1]}`),
    h("p", {}, h("b", {}, linesTitle)),
    lines.map(line),
    moreLines && h("p.muted", {}, moreLines),
    h("p", {}, h("b", {}, cutsTitle)),
    differences.map(difference),
    count > differences.length && h("p.muted", {}, `The first ${differences.length} of ${plural(count, "difference")}.`),
  ];
}
