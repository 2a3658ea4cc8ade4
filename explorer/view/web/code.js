// The drawer under the graph: a partition from its primitives down to CUDA.

import { button, copyButton, h, refill, saveAs } from "./dom.js";

export class CodeDrawer {
  constructor(app) {
    this.app = app;
    this.element = h("section.drawer", { hidden: true, tabindex: -1, "aria-label": "Partition code" });
  }

  async show(id, chosen) {
    const views = await this.app.ask("code", { id });
    const view = views[chosen];
    const code = h("pre.code");
    code.innerHTML = view.html ?? ""; // escaped by Pygments
    const picture = h(".primitives");
    picture.innerHTML = view.svg ?? ""; // escaped by svg.py
    const tabs = Object.keys(views).map((name) =>
      button(".tab", name, () => this.show(id, name), { "aria-pressed": String(name === chosen) }),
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
    this.element.scrollIntoView({ block: "nearest" });
  }

  hide() {
    this.element.hidden = true;
  }
}
