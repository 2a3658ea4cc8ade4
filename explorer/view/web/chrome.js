// What surrounds the picture: the summary line, the toolbar and the legend.

import { button, checkbox, fill, h, saveAs } from "./dom.js";

// Each line keeps its room, so that a toggle does not push the picture down.
export function summaryOf({ name, summary, expression, change, hasTimings, fuser }, listBreaks) {
  return [
    h(".summary-line", {},
      h("span.counts", {}, h("b", {}, name), " ", summary.counts),
      h("span", { title: "Bytes read and written, from shapes alone" }, summary.traffic),
      summary.breaks && button(".link.warning", summary.breaks, listBreaks),
      h("code.current", { title: expression }, fuser.hasRules ? expression : fuser.title),
    ),
    change ? h(".change", {}, change) : h(".muted", {}, `Change a ${fuser.labels.setting} to see which ops move.`),
    hasTimings && h(".summary-line", {},
      summary.time ? h("span.time", {}, summary.time) : h("span.muted", {}, fuser.hasRules ? "These rules have not been run with this executor and these options." : "This plan has not been run with these options."),
      summary.warning && h("span.warning", {}, summary.warning),
    ),
  ];
}

export function legendOf({ legend }) {
  const entry = ([name, glyph, text]) => h(`span.key-${name}`, {}, h(`span.swatch.${name}`, {}, glyph), text);
  return [...legend, ["heat", "", "time"]].map(entry);
}

export function downloads(app) {
  const link = (format) =>
    button(".link", format.toUpperCase(), async () => {
      const text = await app.ask("download", { format, card: app.budget.card }).catch(() => null);
      if (text) saveAs(`${app.overview.name.replace(/\W+/g, "") || "plan"}.${format}`, text);
    });
  return h("span.downloads", {}, "Save as", ["html", "svg", "dot", "json"].map(link));
}

export class Toolbar {
  constructor(app) {
    const { viewport } = app.graph;
    const tool = (text, label, action) => button(".button", text, action, { title: label, "aria-label": label });
    const refold = (level) => async () => {
      await app.act("level", { level: level() });
      viewport.open();
      app.keepSelectionInView();
    };
    this.folding = h("span.tools", {},
      tool("Expand", "Expand: open the modules, then the partitions", refold(() => app.overview.nextLevel)),
      tool("Collapse", "Collapse: back to the opening picture", refold(() => 0)),
    );
    this.state = checkbox("Parameters", (show) => app.act("state", { show }));
    this.state.title = "Draw parameters, buffers, their gradients and saved tensors";
    this.app = app;
    this.shade = checkbox("Shade by time", () => {
      this.offerShade(true);
      app.budget.shade();
    });
    this.element = fill(h(".toolbar"),
      app.source.choice,
      app.search.element,
      h("span.tools", {},
        tool("−", "Zoom out", () => viewport.zoom(0.8)),
        tool("+", "Zoom in", () => viewport.zoom(1.25)),
        tool("Fit", "Fit the graph", () => viewport.fit()),
      ),
      this.folding, this.state, this.shade, app.source.order,
    );
  }

  update(overview, isLive) {
    this.folding.hidden = overview.isSmall;
    this.state.hidden = !overview.hasState || !isLive;
    this.state.lastChild.textContent = overview.saved ? "Parameters, saved" : "Parameters";
    this.state.firstChild.checked = overview.showsState;
  }

  get isShaded() {
    return this.shade.firstChild.checked && !this.shade.hidden;
  }

  offerShade(isOffered) {
    this.shade.hidden = !isOffered;
    this.app.element.classList.toggle("fx-shaded", this.isShaded);
  }
}
