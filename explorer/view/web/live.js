// The anywidget entry: overviews come as a synced trait of the channel, and questions go to it as messages.

import { App } from "./app.js";
import { Questions } from "./questions.js";
import { setSnapshot, snapshotOutputs } from "./snapshot.js";

const GONE = "This widget's kernel has stopped or restarted, so only the picture is left. Run the cell again to use it.";
const OFFLINE = "The connection to the kernel is lost. The picture may not match the controls until it is back.";
const WAITING = "Waiting for the kernel, which is busy or gone. The picture may not match the controls until it answers.";
const ENDED = ["restarting", "autorestarting", "starting", "terminating", "dead"];
const SETTLED = 1000; // milliseconds

async function render({ model, el }) {
  const channel = await model.widget_manager.get_model(model.get("channel").replace("IPY_MODEL_", ""));
  const { kernel } = model.widget_manager; // only JupyterLab and Notebook have one
  const questions = new Questions(channel, () => app.overview.serial, () => onKernel());
  const timers = {};
  const later = (name, delay, action) => {
    clearTimeout(timers[name]);
    timers[name] = setTimeout(action, delay);
  };
  const tell = (news) => questions.ask(news, { graph: app.overview.graph }).catch(() => {});
  const app = new App({ isLive: true, ask: (...question) => questions.ask(...question) });

  const onKernel = () => {
    if (kernel?.isDisposed || ENDED.includes(kernel?.status)) channel.comm_live &&= false;
    if (channel.comm_live) return app.warn(kernel && kernel.connectionStatus !== "connected" ? OFFLINE : questions.isLate && WAITING);
    app.warn(GONE, true);
    questions.dropAll(GONE);
    for (const control of el.closest(".fx-widget")?.querySelectorAll("button, input, select") ?? []) {
      if (!el.contains(control)) control.disabled = true;
    }
  };
  // A control changes in the browser whether or not a kernel hears of it.
  const onControl = ({ target }) => {
    if (target.closest?.(".fx-rules, .fx-run")?.parentElement.contains(el)) later("ping", SETTLED, () => tell("ping"));
  };

  const updateSnapshot = async () => {
    const html = snapshotOutputs(channel).length > 0 && (await tell("snapshot"));
    if (html) setSnapshot(channel, html);
  };
  const onOverview = () => {
    app.show(JSON.parse(channel.get("overview")));
    clearTimeout(timers.ping);
    later("snapshot", SETTLED, updateSnapshot);
    questions.settle();
    onKernel();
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
  const events = { "msg:custom": (reply) => questions.hear(reply), "change:overview": onOverview, comm_live_update: onKernel };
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
    [...Object.values(timers), questions.timer].forEach(clearTimeout);
    themes.disconnect();
    app.resizes.disconnect();
    channel.off(events);
    for (const signal of signals) signal.disconnect(onKernel);
    document.removeEventListener("click", onControl);
    document.removeEventListener("change", onControl);
  };
}

export default { render };
