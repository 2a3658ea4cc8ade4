// The Compare tab: the plan on screen beside the one before it, after a change of fuser or of Inductor's options.

import { button, h, plural } from "./dom.js";

export function compareTab(app) {
  const { titles, count, differences } = app.overview.comparison;
  const side = (name, groups, hidden) => [
    h("b", {}, name),
    h("div", {}, groups.map((text) => h("div", {}, h("code", {}, text))),
      groups.length === 0 && "nothing", hidden > 0 && h(".muted", {}, `and ${hidden} more`)),
  ];
  const entry = ({ place, change, cuts, groups, hidden, graph, ops }) =>
    button(".entry", [
      h("b", {}, place),
      h(".muted", {}, change),
      h(".sides", {}, side("a", groups[0], hidden[0]), side("b", groups[1], hidden[1])),
      cuts.map((cut) => h("div", {}, cut)),
    ], () => ops.length > 0 && app.jump({ type: "ops", ops, title: place }, graph, true));
  return [
    h(".sides.muted", {}, h("b", {}, "a"), `Before, ${titles[0]}`, h("b", {}, "b"), `Now, ${titles[1]}`),
    count ? differences.map(entry) : h("p", {}, "They cut in the same places."),
    count > differences.length && h("p.muted", {}, `The first ${differences.length} of ${plural(count, "difference")}.`),
  ];
}
