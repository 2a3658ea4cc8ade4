// Pan and zoom. x is measured from the middle, so a picture that changes width stays where it was.

const MARGIN = 16;
const READABLE = 0.8;
const LEGIBLE = 0.62;
const MAX_SCALE = 4;
const DRAG_THRESHOLD = 4;

export class Viewport {
  constructor(surface, content) {
    Object.assign(this, { surface, content, x: 0, y: MARGIN, scale: 1, middle: 0, size: { width: 1, height: 1 } });
    this.dragged = false;
    surface.addEventListener("pointerdown", (event) => this.drag(event));
    surface.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  apply() {
    const left = this.middle + this.x - (this.size.width * this.scale) / 2;
    this.content.setAttribute("transform", `translate(${left} ${this.y}) scale(${this.scale})`);
  }

  // Measured here and not in apply, where it would force a layout in the middle of every repaint.
  resized() {
    this.middle = this.surface.clientWidth / 2;
    this.apply();
  }

  fittingScale() {
    const across = (this.surface.clientWidth - 2 * MARGIN) / this.size.width;
    const down = (this.surface.clientHeight - 2 * MARGIN) / this.size.height;
    return Math.max(0.02, Math.min(across, down, 1.15));
  }

  fit(least = 0) {
    this.scale = Math.max(this.fittingScale(), least);
    this.isMoved = false;
    this.x = 0;
    this.y = Math.max(MARGIN, (this.surface.clientHeight - this.size.height * this.scale) / 2);
    this.apply();
  }

  // All of the picture if it can be read that way, and else its top.
  open() {
    const across = (this.surface.clientWidth - 2 * MARGIN) / this.size.width;
    this.fit(this.fittingScale() < LEGIBLE ? Math.max(LEGIBLE, Math.min(across, 0.9)) : 0);
  }

  pan(dx, dy) {
    this.isMoved ||= Boolean(dx || dy);
    this.x += dx;
    this.y += dy;
    this.apply();
  }

  zoom(factor, x = 0, y = this.surface.clientHeight / 2) {
    const scale = Math.min(MAX_SCALE, Math.max(this.fittingScale() / 2, this.scale * factor));
    this.x = x - ((x - this.x) * scale) / this.scale;
    this.y = y - ((y - this.y) * scale) / this.scale;
    this.scale = scale;
    this.isMoved = true;
    this.apply();
  }

  // Moves as little as it can, unless asked to centre. Where all do not fit at a readable size, the first `needed`
  // are shown, however small that makes them.
  bringIntoView(elements, centred = false, needed = 1) {
    if (!elements.length) return;
    const frame = this.surface.getBoundingClientRect();
    const room = (box) => Math.min((frame.width - 2 * MARGIN) / box.width, (frame.height - 2 * MARGIN) / box.height);
    if (room(bounds(elements)) * this.scale < LEGIBLE) elements = elements.slice(0, needed);
    const fitting = Math.min(Math.max(this.scale, READABLE), room(bounds(elements)) * this.scale);
    const scale = elements.length > 1 ? fitting : Math.max(LEGIBLE, fitting);
    if (scale !== this.scale) this.zoom(scale / this.scale);
    const [box, whole] = [bounds(elements), bounds([this.content])];
    const along = (from, to) => {
      const isAllInView = whole[from] >= frame[from] && whole[to] <= frame[to];
      return shift(box[from], box[to], frame[from], frame[to], centred && !isAllInView);
    };
    this.pan(along("left", "right"), along("top", "bottom"));
  }

  drag(down) {
    if (down.button !== 0) return;
    let last = down;
    this.dragged = false;
    const done = new AbortController();
    const move = (event) => {
      this.dragged ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > DRAG_THRESHOLD;
      if (!this.dragged) return;
      this.pan(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    window.addEventListener("pointermove", move, { signal: done.signal });
    for (const name of ["pointerup", "pointercancel"]) {
      window.addEventListener(name, () => done.abort(), { signal: done.signal });
    }
  }

  // The page scrolls as usual until the graph is clicked.
  wheel(event) {
    if (!event.ctrlKey && document.activeElement !== this.surface) return;
    event.preventDefault();
    const frame = this.surface.getBoundingClientRect();
    const pixels = Math.max(-60, Math.min(60, event.deltaY * (event.deltaMode ? 16 : 1)));
    this.zoom(Math.exp(-pixels / 300), event.clientX - frame.left - frame.width / 2, event.clientY - frame.top);
  }
}

function bounds(elements) {
  const boxes = elements.map((element) => element.getBoundingClientRect());
  const [left, top] = ["left", "top"].map((side) => Math.min(...boxes.map((box) => box[side])));
  const [right, bottom] = ["right", "bottom"].map((side) => Math.max(...boxes.map((box) => box[side])));
  return { left, top, right, bottom, width: right - left, height: bottom - top };
}

function shift(from, to, min, max, centred) {
  if (from >= min && to <= max && !centred) return 0;
  if (to - from > max - min - 2 * MARGIN) return min + MARGIN - from;
  if (centred || to < min || from > max) return (min + max - from - to) / 2;
  return from < min ? min + MARGIN - from : max - MARGIN - to;
}
