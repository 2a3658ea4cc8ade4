// The What if tab, and the same edits offered on an op's details.

import { button, checkbox, copyButton, h } from "./dom.js";

const LISTS = {
  eager: ["Keep eager", "These ops never fuse."],
  as_view: ["Count as a view", "The view rule applies to these ops."],
  as_compute: ["Count as compute", "These views count like any other op."],
  alone: ["May fuse alone", "These ops form a partition even with single-op fusion off."],
};

function edit(app, setting, selectors, isListed) {
  return app.act("what_if", { setting, [isListed ? "add" : "remove"]: selectors });
}

export function whatIfFor(app, op) {
  if (op.support === "none") return null;
  const choice = (list, selector, text) =>
    checkbox(text, (on) => edit(app, list, [selector], on), app.overview.settings[list].includes(selector));
  const rows = ["eager", op.isView ? "as_compute" : "as_view", "alone"].map((list) => [
    h("span", {}, LISTS[list][0]),
    choice(list, op.selector, "this op"),
    choice(list, op.kind, `every ${op.kind.replace("aten.", "")}`),
  ]);
  return [h("h4", {}, "What if"), h(".choices", {}, rows)];
}

export function whatIfTab(app) {
  const { expression, settings } = app.overview;
  const code = h("pre.expression", {}, expression);
  const heading = h(".row", {}, h("h4", {}, app.overview.fuser.hasRules ? "These rules in Python" : "This plan in Python"), copyButton(() => expression, () => code));
  if (!app.backend.isLive || !app.overview.fuser.hasRules) return [heading, code];
  const editors = Object.entries(LISTS).map(([list, [title, help]]) => {
    const input = h("input", { type: "text", placeholder: "add silu_1 or aten.silu", "aria-label": title });
    input.addEventListener("keydown", (event) => {
      const typed = input.value.toLowerCase().split(/[\s,]+/).filter(Boolean);
      if (event.key === "Enter" && typed.length) edit(app, list, typed, true);
    });
    const remove = (selector) =>
      button(".chip", `${selector} ×`, () => edit(app, list, [selector], false), { "aria-label": `Remove ${selector}` });
    return [h("h4", {}, title), h("p.muted", {}, help), h(".chips", {}, settings[list].map(remove), input)];
  });
  return [heading, code, editors];
}
