// The drawer under the graph: a partition from its primitives down to CUDA.

import { button, copyButton, h, refill, saveAs } from "./dom.js";

export class CodeDrawer {
  constructor(app) {
    this.app = app;
    this.element = h("section.drawer", { hidden: true, tabindex: -1, "aria-label": "Partition code" });
  }

  async show(selection, chosen) {
    Object.assign(this, { selection, chosen });
    await this.update();
    this.element.scrollIntoView({ block: "nearest" });
  }

  follow(selection) {
    if (!this.selection) return;
    this.selection = selection;
    this.update();
  }

  // The drawer follows its partition through changes of rules, and is away while those ops are eager.
  async update() {
    const { selection } = this;
    const id = selection ? this.app.partitionOf(selection) : undefined;
    if (id === undefined) return void (this.element.hidden = true);
    const views = await this.app.ask("code", { id });
    if (selection !== this.selection) return;
    const chosen = this.chosen in views ? this.chosen : Object.keys(views)[0];
    const view = views[chosen];
    const code = h("pre.code");
    code.innerHTML = view.html ?? ""; // escaped by Pygments
    const picture = h(".primitives");
    picture.innerHTML = view.svg ?? ""; // escaped by svg.py
    const tabs = Object.keys(views).map((name) =>
      button(".tab", name, () => this.show(selection, name), { "aria-pressed": String(name === chosen) }),
    );
    refill(this.element,
      h(".tabs", {}, h("b", {}, `P${id}`), tabs, h(".spacer"),
        view.html && copyButton(() => code.textContent, () => code),
        view.file && button(".button", "Download", () => saveAs(view.file, code.textContent)),
        button(".button", "Close", () => this.hide()),
      ),
      view.note && h("p.muted", {}, view.note),
      h(".drawer-body", {}, view.svg && picture, view.html && code),
    );
    this.element.hidden = false;
  }

  hide() {
    this.selection = null;
    this.element.hidden = true;
  }
}
