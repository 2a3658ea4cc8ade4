// Ties the parts together and holds the selection. A backend gives it overviews and answers:
// a kernel (live.js) or the data in a saved page (offline.js).

import { adviceTab } from "./advice.js";
import { Budget } from "./budget.js";
import { Toolbar, downloads, legendOf, summaryOf } from "./chrome.js";
import { CodeDrawer } from "./code.js";
import { compareTab } from "./compare.js";
import { detailsOf } from "./details.js";
import { button, fill, h, refill } from "./dom.js";
import { GraphView } from "./graph.js";
import { Remedy } from "./remedy.js";
import { Replay } from "./replay.js";
import { Search } from "./search.js";
import { Sequence } from "./sequence.js";
import { SourceView } from "./source.js";
import { cutsTab, partitionsTab, savedTab } from "./tables.js";
import { whatIfTab } from "./whatif.js";

const MIN_HEIGHT = 400;
const MIN_SEQUENCE_HEIGHT = 520; // the first graph says little about the size of the others
const MAX_HEIGHT = 680;
const ROOM_ROUND_STAGE = 240; // the notebook's bars, the summary and the legend
const ABOUT_THE_PLAN = ["op", "placement", "why", "remedy", "partition", "code", "budget", "memory", "advice", "replay"];

export class App {
  constructor(backend) {
    Object.assign(this, { backend, selection: null, found: [], order: { key: "id", sign: 1 }, indexes: {}, pending: 0 });
    this.graph = new GraphView(this);
    this.search = new Search(this);
    this.replay = new Replay(this);
    this.remedy = new Remedy(this);
    this.code = new CodeDrawer(this);
    this.source = new SourceView(this);
    this.toolbar = new Toolbar(this);
    this.sequence = new Sequence(this);
    this.budget = new Budget(this);
    this.summary = h(".summary", { role: "status" });
    this.problem = h("pre.error", { role: "alert", hidden: true });
    this.notice = h("p.notice", { hidden: true, "aria-live": "assertive" });
    this.legend = h(".legend");
    this.tabs = h(".tabs");
    this.panel = h(".panel", { tabindex: -1, onscroll: () => (this.isScrolled = this.panel.scrollTop > 0) });
    this.stage = h(".stage", {},
      h(".canvas", {}, this.toolbar.element, h(".pane", {}, this.graph.element, this.sequence.ending, this.source.element)),
      h("aside.side", {}, this.tabs, this.panel),
    );
    // JupyterLab would take plain keys as commands, and move the focus to the cell.
    const onkeydown = (event) => event.ctrlKey || event.metaKey || event.stopPropagation();
    this.element = h(".app", { onkeydown },
      this.notice, this.summary, this.problem, this.sequence.element, this.stage, this.legend, this.code.element,
      this.budget.element,
    );
    this.resizes = new ResizeObserver(() => this.resized());
    this.resizes.observe(this.graph.element);
  }

  get planKey() {
    return planOf(this.overview);
  }

  resized() {
    if (!this.graph.element.clientWidth) return;
    this.graph.viewport.resized();
    if (!this.isPlaced) this.graph.viewport.open();
    this.isPlaced = true;
  }

  show(overview) {
    const before = this.overview;
    const isNewGraph = before?.graph !== overview.graph || before.fuser.name !== overview.fuser.name;
    const isNewPlan = !before || planOf(before) !== planOf(overview);
    const [was] = isNewGraph ? [] : this.selected().filter((item) => this.graph.isInView(item));
    this.overview = overview;
    if (!before) {
      const wanted = Math.min(MAX_HEIGHT, innerHeight - ROOM_ROUND_STAGE, overview.isSmall ? overview.picture.height + 80 : Infinity);
      this.stage.style.height = `${Math.max(overview.sequence ? MIN_SEQUENCE_HEIGHT : MIN_HEIGHT, wanted)}px`;
    }
    this.tab ??= overview.isSmall ? "Details" : "Partitions";
    const isOffered = { Saved: overview.saved, Compare: overview.comparison, Replay: overview.graphFuser.hasReplay };
    if (this.tab in isOffered && !isOffered[this.tab]) this.tab = "Details";
    fill(this.summary, summaryOf(overview, () => this.sequence.list(null)));
    this.sequence.update(overview);
    refill(this.legend, legendOf(overview), this.source.methods, this.backend.isLive && downloads(this));
    this.toolbar.update(overview, this.backend.isLive);
    this.graph.show(overview.picture);
    const moved = this.graph.holding(overview.moved);
    this.graph.mark("moved", moved);
    this.graph.tag("moved", moved.map((item) => [item, item.kind === "op" ? "moved" : "changed"]));
    // A fuser's options can change which ops a graph has.
    const isGone = (op) => !this.graph.holding([op]).length;
    if (isNewGraph || (isNewPlan && !overview.fuser.hasRules && this.selection?.ops.slice(0, 2).some(isGone))) this.selection = null;
    if (isNewGraph) {
      this.code.hide();
      this.search.leaveGraph();
    }
    // A small graph stays whole as it grows, unless the user has chosen a part of it.
    if (isNewGraph || (isNewPlan && overview.isSmall && !this.graph.viewport.isMoved)) this.graph.viewport.open();
    if (isNewPlan) {
      this.path = [];
      this.replay.rewind();
    }
    this.source.update();
    this.markSelection();
    if (was) this.keepSelectionInView();
    if (was?.kind === "op" && isNewPlan && this.selection.type !== "ops") this.reveal(this.selection.ops.slice(0, 2));
    const hasNewAnswers = isNewPlan || before.run !== overview.run || before.traces !== overview.traces;
    if (hasNewAnswers) this.problem.hidden = true;
    this.budget.update(overview, hasNewAnswers);
    if (hasNewAnswers) this.code.update();
    if (hasNewAnswers || this.tab === "Replay") this.showTab();
  }

  warn(text, isFinal = false) {
    this.notice.hidden = !text;
    if (this.notice.textContent !== (text || "")) this.notice.textContent = text || "";
    if (isFinal) this.element.classList.add("fx-stopped");
  }

  // Partitions are renumbered by a change of rules, so one is held by its ops. This is the one that has most of them.
  partitionOf({ type, id, ops, digest }) {
    if (type !== "partition") return undefined;
    if (digest === this.overview.digest) return id;
    const wanted = new Set(ops);
    const shared = (row) => row.ops.filter((op) => wanted.has(op)).length;
    return this.partitionsWith(ops).sort((a, b) => shared(b) - shared(a))[0]?.id;
  }

  partitionsWith(ops) {
    const wanted = new Set(ops);
    return this.overview.partitions.filter((row) => row.ops.some((op) => wanted.has(op)));
  }

  keepSelectionInView() {
    const items = this.selected();
    if (!items.some((item) => this.graph.isInView(item))) this.graph.bringIntoView(items);
  }

  // An answer about a plan that has left the screen never arrives, since the new plan has asked again.
  async ask(question, details = {}, onProgress = undefined) {
    const plan = planOf(this.overview);
    this.element.setAttribute("aria-busy", ++this.pending > 0);
    const [{ value, reason }] = await Promise.allSettled([
      (async () => this.backend.ask(question, { graph: this.overview.graph, ...details }, onProgress))(),
    ]);
    this.element.setAttribute("aria-busy", --this.pending > 0);
    if (ABOUT_THE_PLAN.includes(question) && plan !== planOf(this.overview)) return new Promise(() => {});
    if (!reason) return value;
    this.problem.textContent = reason.message;
    this.problem.hidden = false;
    throw reason;
  }

  // Resolves once the new overview, or the reason for refusing, is shown.
  act(action, details) {
    this.problem.hidden = true;
    return this.ask(action, details).catch(() => {});
  }

  // A fuser with no rules has its own graphs, so an index is kept only if the plan that it was asked of is still on screen.
  async index(graph = this.overview.graph) {
    const keyOf = ({ fuser, expression }) => (fuser.hasRules ? graph : `${graph} ${expression}`);
    const key = keyOf(this.overview);
    const index = this.indexes[key] ?? (await this.ask("index", { graph }));
    return key === keyOf(this.overview) ? (this.indexes[key] = index) : this.index(graph);
  }

  // A choice that has to wait for the kernel calls this first. What it gives says whether a later one has been made.
  newChoice() {
    const choice = (this.choice = {});
    return () => choice !== this.choice;
  }

  async reveal(ops, insidePartitions = true) {
    const hides = (item) => item.kind !== "op" && (insidePartitions || item.partition === null);
    if (this.graph.holding(ops).some(hides)) await this.act("reveal", { ops, insidePartitions });
  }

  async activate(item, isSecond) {
    const { graph } = this;
    const first = this.selection?.ops[0];
    if (item.kind === "connector") return graph.moveCursor(graph.item(item.far), true);
    if (item.kind === "end") return this.select({ type: "end", ops: [], key: item.key, title: item.title, hint: item.hint });
    const [op] = graph.within(item).flatMap((each) => each.ops);
    if (isSecond && first && first !== op) return this.select({ type: "pair", ops: [first, op] });
    if (item.kind === "op") return this.select({ type: "op", ops: [op] });
    const isOvertaken = this.newChoice();
    if (!item.isBox) await graph.anchored(item.key, () => this.act("open", { key: item.key }));
    if (isOvertaken()) return;
    if (item.kind === "partition") return this.select(this.partitionSelection(item.partition));
    if (item.kind === "eager") return this.select({ type: "op", ops: [op] });
    const opened = graph.item(item.key) ?? item;
    const ops = [...new Set(graph.within(opened).flatMap((each) => each.ops))];
    return this.select({ type: "ops", key: opened.kind === "module" && item.key, title: opened.title, ops });
  }

  async close(box) {
    if (!box) return;
    await this.graph.anchored(box.key, () => this.act("close", { key: box.key }));
    this.graph.moveCursor(this.graph.item(box.key), false);
  }

  partitionSelection(id) {
    return { type: "partition", id, ops: this.overview.partitions[id].ops, digest: this.overview.digest };
  }

  // A cut can run through one op.
  cutSelection([producer, consumer]) {
    return producer === consumer ? { type: "op", ops: [producer] } : { type: "pair", ops: [producer, consumer] };
  }

  async jumpToPartition(id, graph = this.overview.graph, keepTab = false) {
    const isOvertaken = this.newChoice();
    if (graph !== this.overview.graph) await this.act("graph", { name: graph });
    if (!isOvertaken()) await this.jump(this.partitionSelection(id), undefined, keepTab);
  }

  // Selects something that may be hidden, out of view or in another graph.
  async jump(selection, graph = this.overview.graph, keepTab = false) {
    const isOvertaken = this.newChoice();
    if (graph !== this.overview.graph) await this.act("graph", { name: graph });
    if (isOvertaken() || graph !== this.overview.graph) return;
    const isFew = selection.ops.length <= 12;
    await this.reveal(isFew ? selection.ops : selection.ops.slice(0, 1), selection.type !== "partition");
    if (isOvertaken() || graph !== this.overview.graph) return;
    await this.select(selection, keepTab);
    if (selection !== this.selection) return;
    const selected = this.selected();
    this.graph.moveCursor(selected[0], false);
    this.graph.bringIntoView([...selected, ...this.graph.holding(this.path)], true, selection.type === "pair" ? selected.length : 1);
  }

  async select(selection, keepTab = false) {
    this.newChoice();
    this.problem.hidden = true;
    this.selection = selection;
    this.path = [];
    if (selection && !keepTab) this.tab = "Details";
    this.markSelection();
    if (selection?.type === "partition") this.code.follow(selection);
    await this.showTab();
    if (selection?.type !== "pair" || selection !== this.selection) return;
    const before = this.overview;
    await this.reveal([...selection.ops, ...this.path]);
    if (before !== this.overview && selection === this.selection) this.graph.bringIntoView(this.selected(), false, 2);
  }

  selected() {
    const { graph, selection } = this;
    if (!selection) return [];
    const whole = graph.item(selection.type === "partition" ? `partition:${this.partitionOf(selection)}` : selection.key);
    return whole ? [whole] : graph.holding(selection.ops);
  }

  setFound(ops) {
    this.found = ops;
    this.graph.mark("found", this.graph.holding(ops));
  }

  markSelection() {
    this.graph.mark("selected", this.selected());
    this.graph.markPath(this.path ?? []);
    this.setFound(this.found);
    this.source.mark();
  }

  async showTab(name = this.tab) {
    const contents = {
      Details: () => null,
      Partitions: () => partitionsTab(this),
      Cuts: () => cutsTab(this),
      Advice: () => adviceTab(this),
      ...(this.overview.comparison && { Compare: () => compareTab(this) }),
      ...(this.overview.graphFuser.hasReplay && { Replay: () => this.replay.tab() }),
      "What if": () => whatIfTab(this),
      ...(this.overview.saved && { Saved: () => savedTab(this) }),
      ...(this.overview.summary.breaks && { Breaks: () => this.sequence.tab() }),
    };
    const isSwitch = name !== this.shownTab;
    this.tab = this.shownTab = name;
    const tab = (each) => button(".tab", each, () => this.showTab(each), { "aria-pressed": String(each === name) });
    refill(this.tabs, Object.keys(contents).map(tab));
    this.element.classList.toggle("fx-replaying", name === "Replay");
    const turn = (this.turn = {});
    this.remedy.keepOnly(this.selection?.ops);
    if (name !== "Details") {
      const content = contents[name]();
      if (this.panel.firstChild !== content) refill(this.panel, content);
      if (isSwitch) this.panel.scrollTop = 0;
      if (name === "Replay") return;
    }
    this.replay.clear();
    const { selection } = this;
    const details = await detailsOf(this, selection).catch((error) => [h("p.muted", {}, error.message)]);
    if (turn !== this.turn) return;
    this.path = details.path ?? []; // drawn whichever tab is open
    this.markSelection();
    if (name === "Cuts" && details.remedy) this.panel.querySelector(".fx-entry[aria-current]")?.after(details.remedy());
    if (name !== "Details") return;
    details.remedy?.();
    refill(this.panel, details);
    if (isSwitch || selection !== this.shownSelection) this.panel.scrollTop = 0;
    this.shownSelection = selection;
  }
}

function planOf({ graph, expression, digest }) {
  return `${graph} ${expression} ${digest}`;
}
