// The setting that would fuse the selected ops. The search for it may take long, so it comes after the reason.

import { notStored } from "./details.js";
import { button, fill, h } from "./dom.js";

export class Remedy {
  constructor(app) {
    this.app = app;
    this.search = null;
  }

  // An element that fills in as the search goes. Asking again about the same ops and plan gives the same one.
  of(ops) {
    const key = this.keyOf(ops);
    if (this.search?.key === key) return this.search.element;
    this.stop();
    this.search = { key, ops, element: h(".remedy", { "aria-live": "polite" }), isPending: false };
    this.start(this.search);
    return this.search.element;
  }

  // Stops a search that is not about these ops and the plan on screen.
  keepOnly(ops) {
    if (this.search?.key !== this.keyOf(ops)) this.stop();
  }

  keyOf(ops) {
    return `${this.app.planKey} ${ops}`;
  }

  stop() {
    if (this.search?.isPending && this.app.backend.isLive) this.cancel();
    this.search = null;
  }

  cancel() {
    this.app.backend.ask("stop_search", { graph: this.app.overview.graph }).catch(() => {});
  }

  async start(search) {
    const { app } = this;
    const { element, ops } = search;
    const stage = h(".muted");
    const bar = document.createElement("progress");
    const onProgress = ({ share, text }) => {
      if (!element.contains(bar)) element.append(h(".row", {}, bar, button(".button", "Cancel", () => this.cancel())), stage);
      bar.value = share;
      stage.textContent = text;
    };
    fill(element, h("p.muted", {}, `Looking for a setting that fuses ${ops.length > 1 ? "them" : "it"}…`));
    search.isPending = true;
    const found = await app.ask("remedy", { ops }, onProgress).catch(() => null);
    search.isPending = false;
    if (!found) {
      const again = button(".link", "Look again", () => this.start(search));
      fill(element, h("p.muted", {}, "The search for a setting was stopped. ", again));
      return;
    }
    const { text, rules, options, change } = found;
    const apply = () => (rules ? app.act("rules", { settings: rules }) : app.act("fuser", { name: app.overview.fuser.name, options }));
    fill(element, text && h("p.reason", {}, text), notStored(app, found), (rules || options) && button(".button.primary.apply", `Apply: ${change}`, apply));
  }
}
