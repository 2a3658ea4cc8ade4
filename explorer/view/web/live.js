// The anywidget entry: overviews come as a synced trait of the channel, and questions go to it as messages.

import { App } from "./app.js";

const GONE = "This widget's kernel has stopped or restarted, so only the picture is left. Run the cell again to use it.";
const OFFLINE = "The connection to the kernel is lost. The picture may not match the controls until it is back.";
const WAITING = "Waiting for the kernel, which is busy or gone. The picture may not match the controls until it answers.";
const ENDED = ["restarting", "autorestarting", "starting", "terminating", "dead"];
const PATIENCE = 3000; // milliseconds
const SETTLED = 1000;

async function render({ model, el }) {
  const channel = await model.widget_manager.get_model(model.get("channel").replace("IPY_MODEL_", ""));
  const { kernel } = model.widget_manager; // only JupyterLab and Notebook have one
  const waiting = new Map();
  const view = Math.random().toString(36).slice(2); // every view of a widget hears every reply
  const timers = {};
  let sent = 0;
  const later = (name, delay, action) => {
    clearTimeout(timers[name]);
    timers[name] = setTimeout(action, delay);
  };
  const ask = (question, details) =>
    new Promise((resolve, reject) => {
      if (!channel.comm_live) throw new Error("This needs the kernel. Run the cell again.");
      const id = `${view}:${sent++}`;
      if (!waiting.size) later("patience", PATIENCE, () => onHealth(waiting.size > 0));
      waiting.set(id, { resolve, reject });
      channel.send({ id, question, details });
    });
  const tell = (news) => ask(news, { graph: app.overview.graph }).catch(() => {});
  const app = new App({ isLive: true, ask });

  const onHealth = (isLate = false) => {
    if (kernel?.isDisposed || ENDED.includes(kernel?.status)) channel.comm_live &&= false;
    if (channel.comm_live) return app.warn(kernel && kernel.connectionStatus !== "connected" ? OFFLINE : isLate && WAITING);
    app.warn(GONE, true);
    for (const { reject } of waiting.values()) reject(new Error(GONE));
    waiting.clear();
    for (const control of el.closest(".fx-widget")?.querySelectorAll("button, input, select") ?? []) {
      if (!el.contains(control)) control.disabled = true;
    }
  };
  const onKernel = () => onHealth(app.notice.textContent === WAITING && waiting.size > 0);
  // A control changes in the browser whether or not a kernel hears of it.
  const onControl = ({ target }) => {
    if (target.closest?.(".fx-rules, .fx-run")?.parentElement.contains(el)) later("ping", SETTLED, () => tell("ping"));
  };

  // A reply can overtake the overview that was sent before it.
  const settle = () => {
    for (const [id, { reply, resolve, reject }] of waiting) {
      if (!reply || reply.serial > app.overview.serial) continue;
      waiting.delete(id);
      if (reply.error) reject(new Error(reply.error));
      else resolve(reply.answer);
    }
    onKernel();
  };
  const onReply = (reply) => {
    if (waiting.has(reply.id)) waiting.get(reply.id).reply = reply;
    settle();
  };
  const onOverview = () => {
    app.show(JSON.parse(channel.get("overview")));
    clearTimeout(timers.ping);
    later("snapshot", SETTLED, () => kernel && tell("snapshot"));
    settle();
  };
  const onTheme = () => {
    const dark = document.body.dataset.jpThemeLight === "false" || document.documentElement.matches("[theme=dark]");
    app.element.classList.toggle("fx-dark", dark);
    if (channel.get("dark") === dark || !channel.comm_live) return;
    channel.set("dark", dark);
    channel.save_changes();
  };
  const themes = new MutationObserver(onTheme);
  themes.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  const events = { "msg:custom": onReply, "change:overview": onOverview, comm_live_update: onKernel };
  const signals = kernel ? [kernel.statusChanged, kernel.connectionStatusChanged, kernel.disposed] : [];
  channel.on(events);
  for (const signal of signals) signal.connect(onKernel);
  document.addEventListener("click", onControl);
  document.addEventListener("change", onControl);
  el.append(app.element);
  onTheme();
  onOverview();
  channel.viewCount = (channel.viewCount ?? 0) + 1;
  tell("shown");
  return () => {
    if (--channel.viewCount === 0) tell("removed");
    Object.values(timers).forEach(clearTimeout);
    themes.disconnect();
    app.resizes.disconnect();
    channel.off(events);
    for (const signal of signals) signal.disconnect(onKernel);
    document.removeEventListener("click", onControl);
    document.removeEventListener("change", onControl);
  };
}

export default { render };
