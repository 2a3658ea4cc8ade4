// The questions that a view has sent to the kernel, until each has its answer or is known to be lost.

const PATIENCE = 3000; // milliseconds
const LOST = "The kernel did not answer. Try again.";

export class Questions {
  // `shownSerial` gives that of the overview on screen, and `onChange` is called when `isLate` may have changed.
  constructor(channel, shownSerial, onChange) {
    this.channel = channel;
    this.shownSerial = shownSerial;
    this.onChange = onChange;
    this.view = Math.random().toString(36).slice(2); // every view of a widget hears every reply
    this.waiting = new Map();
    this.sent = 0;
    this.isLate = false;
    this.timer = 0;
  }

  ask(question, details, onProgress) {
    return new Promise((resolve, reject) => {
      if (!this.channel.comm_live) throw new Error("This needs the kernel. Run the cell again.");
      const id = `${this.view}:${this.sent++}`;
      this.waiting.set(id, { resolve, reject, onProgress });
      this.channel.send({ id, question, details });
      this.timer ||= setTimeout(() => this.runOutOfPatience(), PATIENCE);
    });
  }

  // Those that the kernel has said nothing about, oldest first.
  get unheard() {
    return [...this.waiting].filter(([, question]) => !question.isHeard);
  }

  // An interrupt or a lost connection can drop a question. The kernel answers in order, so a later answer shows that.
  runOutOfPatience() {
    const late = this.unheard;
    const dropLost = () => this.drop(late.filter(([, question]) => !question.isHeard), LOST);
    this.isLate = true;
    this.ask("ping", { graph: null }).then(dropLost, () => {});
    this.onChange();
  }

  hear(reply) {
    const question = this.waiting.get(reply.id);
    if (!question) return;
    question.isHeard = true;
    if (reply.progress) question.onProgress?.(reply.progress);
    else question.reply = reply;
    this.settle();
    this.renewPatience();
  }

  // A reply can overtake the overview that was sent before it.
  settle() {
    for (const [id, { reply, resolve, reject }] of this.waiting) {
      if (!reply || reply.serial > this.shownSerial()) continue;
      this.waiting.delete(id);
      if (reply.error) reject(new Error(reply.error));
      else resolve(reply.answer);
    }
  }

  drop(questions, reason) {
    if (!questions.length) return;
    for (const [id, { reject }] of questions) {
      this.waiting.delete(id);
      reject(new Error(reason));
    }
    this.renewPatience();
  }

  renewPatience() {
    clearTimeout(this.timer);
    this.timer = this.unheard.length ? setTimeout(() => this.runOutOfPatience(), PATIENCE) : 0;
    this.isLate = false;
    this.onChange();
  }

  dropAll(reason) {
    this.drop([...this.waiting], reason);
  }
}
