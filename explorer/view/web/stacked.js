// Draws memory over a step as stacked areas. The areas stretch with the page, so all text is HTML laid over them.

import { h } from "./dom.js";

const UNITS = ["B", "kB", "MB", "GB", "TB", "PB"];
const NEAR = 0.5; // the share of a card from which its capacity is drawn
const HEADROOM = 1.14; // for the label over the highest line

export const total = (column) => column.reduce((sum, bytes) => sum + bytes, 0);

export function size(bytes) {
  const power = UNITS.findIndex((_, at) => bytes < 999.5 * 1000 ** at);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${UNITS[power]}`;
}

export function scaleFor(peak, capacity) {
  const hasCapacity = peak > NEAR * capacity;
  const top = HEADROOM * Math.max(peak, hasCapacity ? capacity : 1000);
  const power = 10 ** Math.floor(Math.log10(top / 5));
  const step = power * [1, 2, 5, 10].find((times) => times * power * 5 >= top);
  return { top, hasCapacity, ticks: Array.from({ length: Math.ceil(top / step) }, (_, at) => at * step) };
}

export function chart(title, { phases, peak }, { top, hasCapacity, ticks }, { kinds, card, capacity }) {
  const columns = placed(phases);
  const fullest = columns.find((column) => column.isPeak);
  const described = ({ phase, bytes }) => `${size(total(bytes))}${phase && ` in ${phase}`}`;
  const atPeak = `peak ${described(fullest)}`;
  const reading = h("span", {}, atPeak);
  const plot = h(".plot", { role: "img", "aria-label": `${title}: memory over the step, ${atPeak}` },
    ticks.map((bytes) => styled(h(".tick", {}, h("span", {}, bytes ? size(bytes) : "0")), { bottom: bytes / top })),
    areas(columns, kinds, top),
    columns.filter((column) => column.isFirst && column.left).map(({ left }) => styled(h(".boundary"), { left })),
    hasCapacity && styled(h(".capacity", {}, h("span", {}, `${card}, ${size(capacity)}`)), { bottom: capacity / top }),
    styled(h(".peak"), { left: (fullest.left + fullest.right) / 2, height: total(peak) / top }),
  );
  plot.onpointermove = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    const column = columns.findLast(({ left }) => box.left + left * box.width <= clientX) ?? columns[0];
    reading.textContent = described(column);
    plot.title = kinds.flatMap((name, kind) => (column.bytes[kind] ? `${name} ${size(column.bytes[kind])}` : [])).reverse().join("\n");
  };
  plot.onpointerleave = () => (reading.textContent = atPeak);
  return h(".chart", {},
    h("p", {}, h("b", {}, title), " ", reading),
    plot,
    h(".phases", {}, phases.map(({ name, share }) => styled(h("span", { title: name }, name), { width: share }))),
  );
}

// Each column with its edges, as shares of the width.
function placed(phases) {
  let start = 0;
  return phases.flatMap(({ name, share, columns, peak }) => {
    const [first, width] = [start, share / columns.length];
    start += share;
    return columns.map((bytes, at) => ({
      phase: name, bytes, left: first + at * width, right: first + (at + 1) * width, isFirst: at === 0, isPeak: at === peak,
    }));
  });
}

// Each kind is filled down to the axis, and those below it are painted over that.
function areas(columns, kinds, top) {
  const picture = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  kinds.forEach((_, kind) => {
    const steps = columns.map(({ bytes, right }) => `V${1 - total(bytes.slice(0, kind + 1)) / top}H${right}`);
    picture.prepend(svg("path", { class: `fx-colour-${kind}`, d: `M0 1${steps.join("")}V1Z` }));
  });
  return picture;
}

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function styled(element, shares) {
  for (const [name, share] of Object.entries(shares)) element.style.setProperty(name, `${100 * share}%`);
  return element;
}
