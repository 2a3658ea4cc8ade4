// The backend of a saved page. It looks up what archive.py stored, and has a few pictures of each plan.

export class Offline {
  constructor(archive, show) {
    Object.assign(this, { archive, show, isLive: false, setting: archive.start, levels: {} });
    [this.graphName] = Object.keys(archive.graphs);
    this.archives = [archive, ...archive.others]; // our partitioner's, and one for each plan of another fuser's
  }

  get stored() {
    return this.archive.graphs[this.graphName];
  }

  get plan() {
    return this.stored.plans[this.setting];
  }

  get pictures() {
    return this.plan.pictures.map((position) => this.archive.pool[position]);
  }

  get depth() {
    return Math.min(this.levels[this.graphName] ?? 0, this.plan.pictures.length - 1);
  }

  repaint() {
    const { sequence, pool } = this.archive;
    const change = pool[this.plan.changes[this.previous] ?? this.stored.changesFrom[this.previous]] ?? { moved: [] };
    this.show({ ...this.plan.overview, ...change, sequence, picture: this.pictures[this.depth], nextLevel: this.depth + 1 });
  }

  async ask(question, details) {
    return this[question](details);
  }

  rules({ settings }) {
    const archive = this.archives.find((each) => each.fuser.hasRules);
    const fits = (stored) => Object.entries(stored).every(([name, value]) => settings[name] === value);
    this.moveTo(archive, archive.settings.findIndex(fits));
  }

  fuser({ name, options }) {
    this.moveTo(this.archiveWith(name, options), 0);
  }

  archiveWith(name, options) {
    const text = (values) => String(Object.entries(values).sort());
    return this.archives.find(({ fuser }) => fuser.name === name && text(fuser.options) === text(options));
  }

  // A change across archives is stored for the plans that they start with.
  moveTo(archive, setting) {
    if (archive === this.archive && setting === this.setting) return;
    const isStored = this.setting === this.archive.start && setting === archive.start;
    this.previous = archive === this.archive ? this.setting : isStored && this.archive.key;
    Object.assign(this, { archive, setting });
    if (!(this.graphName in archive.graphs)) [this.graphName] = Object.keys(archive.graphs);
    this.repaint();
  }

  graph({ name }) {
    this.graphName = name;
    this.repaint();
  }

  level({ level }) {
    if (level < 0) return;
    this.levels[this.graphName] = level;
    this.repaint();
  }

  // The nearest picture in which a folded node is open, or an open box is folded. It is -1 if there is none.
  toggling(key, isBox) {
    const opens = ({ items }) => items.some((item) => item.key === key && item.isBox);
    if (isBox) return this.pictures.findLastIndex((picture, depth) => depth < this.depth && !opens(picture));
    return this.pictures.findIndex((picture, depth) => depth > this.depth && opens(picture));
  }

  open({ key }) {
    this.level({ level: this.toggling(key, false) });
  }

  close({ key }) {
    this.level({ level: this.toggling(key, true) });
  }

  reveal({ ops: [op], insidePartitions }) {
    const isClose = (item) => item.kind === "op" || (!insidePartitions && item.partition !== null);
    const shows = ({ items }) => items.some((item) => isClose(item) && item.ops.includes(op));
    this.level({ level: this.pictures.findIndex((picture, depth) => depth >= this.depth && shows(picture)) });
  }

  index({ graph }) {
    return this.archive.graphs[graph].index;
  }

  op({ name }) {
    return this.stored.ops[name];
  }

  placement({ name }) {
    return this.archive.pool[this.stored.placements[name][this.setting]];
  }

  partition({ id }) {
    return this.archive.pool[this.plan.partitions[id]];
  }

  // A large program has other cards only for the plan that the page was saved with.
  predictions(wanted) {
    const stored = this.archive.budgets[this.setting];
    const card = wanted in stored ? wanted : Object.keys(stored)[0];
    const [plan, eager, advice, fit, eagerMemory, planMemory, marks, ...columns] = stored[card].map((position) => this.archive.pool[position]);
    const cardNote = wanted && wanted !== card && `These figures are for the ${card}. This page has the ${wanted}'s only for the plan that it was saved with.`;
    const cards = Object.keys(stored);
    return {
      budget: { ...plan, eager, cards, cardNote },
      advice: { ...advice, cardNote },
      memory: { ...fit, eager: eagerMemory, plan: planMemory, cards, cardNote },
      source: { text: this.archive.source, marks, columns, cardNote },
    };
  }

  budget({ card }) {
    return this.predictions(card).budget;
  }

  memory({ card }) {
    return this.predictions(card).memory;
  }

  source({ card }) {
    return this.predictions(card).source;
  }

  advice({ card }) {
    return this.predictions(card).advice;
  }

  code({ id }) {
    const views = this.plan.code[id];
    if (!views) throw new Error(`This page does not hold the code of P${id}. In Python:\n${this.call("inspect", id)}`);
    return Object.fromEntries(Object.entries(views).map(([name, position]) => [name, this.archive.pool[position]]));
  }

  replay({ count }) {
    const total = this.plan.steps.length - 1;
    if (total < 0) return { text: "This graph is too large for the page to hold its replay. In Python:", call: this.call("replay") };
    const taken = this.plan.steps.slice(0, count + 1).map((position) => this.archive.pool[position]);
    return { ...taken.at(-1), count: taken.length - 1, total, tags: Object.assign({}, ...taken.map((step) => step.tags)) };
  }

  why({ ops }) {
    const positions = this.stored.answers[[...new Set(ops)].sort().join(" ")];
    if (positions) return this.archive.pool[positions[this.setting]];
    const own = ops.map((name) => this.placement({ name }).text).join(" ");
    return { text: `${own} This page holds no answer for the two together. In Python:`, call: this.call("why", ...ops), path: [] };
  }

  remedy({ ops }) {
    return this.why({ ops }).remedy ?? {};
  }

  call(method, ...values) {
    const given = [...values.map((value) => JSON.stringify(value)), `graph="${this.graphName}"`];
    const { expression, fuser } = this.plan.overview;
    return `${fuser.hasRules ? `program.partition(${expression})` : expression}.${method}(${given.join(", ")})`;
  }
}
