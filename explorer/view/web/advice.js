// The Advice tab.

import { button, fill, h, noticeOf } from "./dom.js";

export function adviceTab(app) {
  const element = h("div", {}, h("p.muted", {}, "Looking for what to change…"));
  app.ask("advice", { card: app.budget.card }).then(
    ({ headline, items, notice }) => fill(element, noticeOf(notice), h("p.muted", {}, headline), items.map((item) => entry(app, item))),
    (error) => fill(element, h("p.muted", {}, error.message)),
  );
  return element;
}

function entry(app, { source, gain, text, numbers, graph, ops, place }) {
  const words = text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));
  const go = async () => {
    await (ops.length ? app.jump({ type: "ops", title: source, ops }, graph, true) : app.select(null, true));
    await (place ? app.source.pointAt(place) : app.source.open(true));
  };
  const content = [
    h(".row", {}, h("code", {}, source), gain && h("b", { title: "The predicted gain for one call" }, `should save ${gain}`)),
    h("div", {}, words),
    numbers && h(".muted", {}, numbers),
  ];
  return place || ops.length ? button(".entry.advice", content, go) : h(".entry.advice", {}, content);
}
