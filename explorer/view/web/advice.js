// The Advice tab.

import { button, fill, h } from "./dom.js";

export function adviceTab(app) {
  const element = h("div", {}, h("p.muted", {}, "Looking for what to change…"));
  app.ask("advice", { card: app.budget.card }).then(
    ({ headline, items, cardNote }) => fill(element, cardNote && h("p.warning", {}, cardNote), h("p.muted", {}, headline), items.map((item) => entry(app, item))),
    (error) => fill(element, h("p.muted", {}, error.message)),
  );
  return element;
}

function entry(app, { source, gain, text, numbers, graph, ops }) {
  const words = text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));
  const jump = () => (ops.length ? app.jump({ type: "ops", title: source, ops }, graph, true) : app.act("graph", { name: graph }));
  return button(".entry.advice", [
    h(".row", {}, h("code", {}, source), h("b", { title: "The predicted gain for one call" }, `should save ${gain}`)),
    h("div", {}, words),
    numbers && h(".muted", {}, numbers),
  ], jump);
}
