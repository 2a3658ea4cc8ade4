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

  get startingRules() {
    return this.stored.plans[this.archive.start].overview.expression;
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

  // What the page lacks for this card or these rules comes from its own card or plan, with a `notice` that says so.
  predictions(wanted) {
    const { budgets, cards, pool, source, start } = this.archive;
    const stored = budgets[this.setting];
    const card = wanted in stored ? wanted : Object.keys(stored)[0];
    const { columns, advice, ...parts } = stored[card];
    const { budget, eagerGroups, fit, eagerMemory, planMemory, marks } = valuesAt(parts, pool);
    const lacksCard = wanted && wanted !== card;
    const lack = wanted in budgets[start] ? `has the ${wanted}'s only for the plan that it was saved with` : `does not hold the ${wanted}'s`;
    const cardNotice = (method) =>
      lacksCard && { text: `These figures are for the ${card}. This page ${lack}.`, call: this.call(method, [wanted]) };
    const planNotice = advice === undefined && {
      text: `This advice is for the ${card} under ${this.startingRules}. This page holds none for other rules.`,
      call: this.call("advice", [wanted ?? card]),
    };
    const notice = cardNotice("predict");
    const choice = { cards, lacks: cards.filter((name) => !(name in stored)), wanted };
    return {
      budget: { ...budget, ...choice, eager: eagerGroups, notice },
      advice: { ...pool[advice ?? budgets[start][card].advice], notice: planNotice || cardNotice("advice") },
      memory: { ...fit, ...choice, eager: eagerMemory, plan: planMemory, notice },
      source: { text: source, marks, columns: columns.map((position) => pool[position]), notice },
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
    const stored = this.plan.code[id];
    const call = this.callOnGraph("inspect", id);
    if (!stored) throw new Error(`This page does not hold the code of P${id}. In Python:\n${call}`);
    const views = valuesAt(stored.views, this.archive.pool);
    const [graph, first] = stored.of;
    if (graph === this.graphName && first === id) return views;
    const other = graph === this.graphName ? `P${first}` : `P${first} of ${graph}`;
    const note = `This is the code of ${other}, which has the same primitives as P${id}.`;
    return Object.fromEntries(Object.entries(views).map(([name, view]) => [name, { ...view, note: `${note} ${view.note ?? ""}` }]));
  }

  replay({ count }) {
    const total = this.plan.steps.length - 1;
    if (total < 0) {
      const isElsewhere = this.stored.plans[this.archive.start].steps.length > 0;
      const text = isElsewhere ? `This page holds the replay only under ${this.startingRules}.` : "This graph is too large for the page to hold its replay.";
      return { text: `${text} In Python:`, call: this.callOnGraph("replay") };
    }
    const taken = this.plan.steps.slice(0, count + 1).map((position) => this.archive.pool[position]);
    return { ...taken.at(-1), count: taken.length - 1, total, tags: Object.assign({}, ...taken.map((step) => step.tags)) };
  }

  answer(ops) {
    return this.archive.pool[this.stored.answers[[...new Set(ops)].sort().join(" ")]?.[this.setting]];
  }

  // The first ops with an answer that are to another layer what these are to theirs.
  alike(ops) {
    const { answers, roles } = this.stored;
    const rolesOf = (names) => String(names.map((name) => roles[name]).sort());
    const wanted = rolesOf(ops);
    return Object.keys(answers).map((key) => key.split(" ")).find((names) => rolesOf(names) === wanted && this.answer(names));
  }

  why({ ops }) {
    const stored = this.answer(ops);
    if (stored) return stored;
    const own = ops.map((name) => this.placement({ name }).text).join(" ");
    return { ...this.missing(`${own} This page holds no answer for the two together.`, ops), path: [] };
  }

  remedy({ ops }) {
    return this.answer(ops)?.remedy ?? (ops.length > 1 ? {} : this.missing("This page does not say whether a setting fuses it.", ops));
  }

  missing(text, ops) {
    return { text: `${text} In Python:`, call: this.callOnGraph("why", ...ops), alike: this.alike(ops) };
  }

  callOnGraph(method, ...values) {
    return this.call(method, values, `graph="${this.graphName}"`);
  }

  call(method, values, ...keywords) {
    const given = [...values.map((value) => JSON.stringify(value)), ...keywords];
    const { expression, fuser } = this.plan.overview;
    return `${fuser.hasRules ? `program.partition(${expression})` : expression}.${method}(${given.join(", ")})`;
  }
}

function valuesAt(positions, pool) {
  return Object.fromEntries(Object.entries(positions).map(([name, position]) => [name, pool[position]]));
}
