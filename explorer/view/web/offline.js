// The backend of a saved page. It answers from what archive.py worked out, and has a few pictures of each plan.

const NO_CODE = "The page does not hold this partition's code, which keeps a large graph's file small. See it in the notebook.";
const NO_REPLAY = "This graph has too many steps for a saved page. Replay it in the notebook.";

export class Offline {
  constructor(archive, show) {
    Object.assign(this, { archive, show, isLive: false, key: archive.start, levels: {} });
    [this.graphName] = Object.keys(archive.graphs);
  }

  get plan() {
    return this.archive.plans[this.key][this.graphName];
  }

  get pictures() {
    return this.plan.pictures.map((position) => this.archive.pool[position]);
  }

  get depth() {
    return Math.min(this.levels[this.graphName] ?? 0, this.plan.pictures.length - 1);
  }

  repaint() {
    const change = this.archive.changes[`${this.previous} > ${this.key}`]?.[this.graphName];
    const picture = this.pictures[this.depth];
    const { sequence, pool } = this.archive;
    this.show({ ...this.plan.overview, sequence, moved: [], ...pool[change], picture, nextLevel: this.depth + 1 });
  }

  async ask(question, details) {
    return this[question](details);
  }

  rules({ settings }) {
    const key = this.archive.controls.map(([name]) => settings[name]).join(" ");
    if (key === this.key) return;
    [this.previous, this.key] = [this.key, key];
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

  open({ key }) {
    const opens = ({ items }) => items.some((item) => item.key === key && item.isBox);
    this.level({ level: this.pictures.findIndex((picture, depth) => depth > this.depth && opens(picture)) });
  }

  close({ key }) {
    const opens = ({ items }) => items.some((item) => item.key === key && item.isBox);
    this.level({ level: this.pictures.findLastIndex((picture, depth) => depth < this.depth && !opens(picture)) });
  }

  reveal({ ops: [op], insidePartitions }) {
    const isClose = (item) => item.kind === "op" || (!insidePartitions && item.partition !== null);
    const shows = ({ items }) => items.some((item) => isClose(item) && item.ops.includes(op));
    this.level({ level: this.pictures.findIndex((picture, depth) => depth >= this.depth && shows(picture)) });
  }

  index() {
    return this.archive.graphs[this.graphName].index;
  }

  op({ name }) {
    return this.archive.graphs[this.graphName].ops[name];
  }

  placement({ name }, plan = this.plan) {
    const positions = (this.index().positions ??= new Map(this.index().ops.map(([op], position) => [op, position])));
    return this.archive.pool[plan.placements[positions.get(name)]];
  }

  partition({ id }) {
    return this.archive.pool[this.plan.partitions[id]];
  }

  code({ id }) {
    const views = this.plan.code[id];
    if (!views) throw new Error(NO_CODE);
    return Object.fromEntries(Object.entries(views).map(([name, position]) => [name, this.archive.pool[position]]));
  }

  replay({ count }) {
    const { steps } = this.plan;
    if (!steps.length) return { count: 0, total: 0, text: NO_REPLAY, groups: [], ops: [], path: [] };
    return this.archive.pool[steps[Math.min(count, steps.length - 1)]];
  }

  why({ ops }) {
    const position = this.plan.pairs[ops.join(" ")] ?? this.plan.pairs[ops.toReversed().join(" ")];
    const answer = this.archive.pool[position] ?? this.pieceTogether(ops);
    return answer.together ? answer : { ...answer, ...this.remedy(ops) };
  }

  shared(ops, plan) {
    const [first, last = first] = ops.map((name) => this.placement({ name }, plan).partitions);
    return first.find((id) => id !== null && last.includes(id));
  }

  // A large graph has too many pairs to store, so these answers are made of the ops' own stored reasons.
  pieceTogether(ops) {
    const id = this.shared(ops, this.plan);
    const reasons = (names) => names.map((name) => this.placement({ name }).text).join(" ");
    if (ops.length === 1) return { text: reasons(ops), together: id !== undefined, path: [] };
    if (id !== undefined) return { text: `${ops.join(" and ")} are fused together in P${id}.`, together: true, path: [] };
    const isBarred = (name) => this.placement({ name }).isBarred;
    const path = this.pathThrough(...ops, isBarred) ?? this.pathThrough(...ops.toReversed(), isBarred) ?? [];
    const blocker = path.slice(1, -1).find(isBarred);
    const between = blocker ? ` Data goes from one to the other through ${blocker}. ${reasons([blocker])}` : "";
    return { text: `${ops.join(" and ")} are not fused. ${reasons(ops)}${between}`, together: false, path };
  }

  // The shortest flow of data from one op to another that passes a blocking op.
  pathThrough(first, last, blocks) {
    const seen = new Set();
    const queue = [{ name: first, hasPassed: false }];
    for (const here of queue) {
      if (here.name === last && here.hasPassed) {
        const path = [];
        for (let step = here; step; step = step.before) path.unshift(step.name);
        return path;
      }
      const hasPassed = here.hasPassed || (here.name !== first && blocks(here.name));
      for (const name of this.op(here).users) {
        if (!seen.has(`${name} ${hasPassed}`)) queue.push({ name, hasPassed, before: here });
        seen.add(`${name} ${hasPassed}`);
      }
    }
  }

  // The nearest stored plan in which the ops share a partition.
  remedy(ops) {
    const { settings } = this.plan.overview;
    const names = this.archive.controls.map(([name]) => name);
    const plans = Object.values(this.archive.plans).map((graphs) => graphs[this.graphName]);
    const edits = (plan) => names.filter((name) => plan.overview.settings[name] !== settings[name]);
    const fusing = plans.filter((plan) => this.shared(ops, plan) !== undefined);
    const [best] = fusing.sort((a, b) => edits(a).length - edits(b).length);
    if (!best) return {};
    const python = (value) => (typeof value === "string" ? `"${value}"` : value ? "True" : "False");
    const change = edits(best).map((name) => `${name}=${python(best.overview.settings[name])}`);
    return { rules: best.overview.settings, change: `set ${change.join(" and ")}` };
  }
}
