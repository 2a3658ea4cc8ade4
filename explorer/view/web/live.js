// The anywidget entry: overviews come as a synced trait, and questions go to the kernel as messages.

import { App } from "./app.js";

function render({ model, el }) {
  const waiting = new Map();
  const view = Math.random().toString(36).slice(2); // every view of a widget hears every reply
  let sent = 0;
  const app = new App({
    isLive: true,
    ask: (question, details) =>
      new Promise((resolve, reject) => {
        const id = `${view}:${sent++}`;
        waiting.set(id, { resolve, reject });
        model.send({ id, question, details });
      }),
  });

  // A reply can overtake the overview that was sent before it.
  const settle = () => {
    for (const [id, { reply, resolve, reject }] of waiting) {
      if (!reply || reply.serial > app.overview.serial) continue;
      waiting.delete(id);
      if (reply.error) reject(new Error(reply.error));
      else resolve(reply.answer);
    }
  };
  const onReply = (reply) => {
    if (waiting.has(reply.id)) waiting.get(reply.id).reply = reply;
    settle();
  };
  const onOverview = () => {
    app.show(model.get("overview"));
    settle();
  };
  const onTheme = () => {
    const dark = document.body.dataset.jpThemeLight === "false" || document.documentElement.matches("[theme=dark]");
    app.element.classList.toggle("fx-dark", dark);
    if (model.get("dark") === dark) return;
    model.set("dark", dark);
    model.save_changes();
  };
  const themes = new MutationObserver(onTheme);
  themes.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  model.on("msg:custom", onReply);
  model.on("change:overview", onOverview);
  el.append(app.element);
  onTheme();
  onOverview();
  return () => {
    themes.disconnect();
    app.resizes.disconnect();
    model.off("msg:custom", onReply);
    model.off("change:overview", onOverview);
  };
}

export default { render };
