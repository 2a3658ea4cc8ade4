// Builds elements. Strings always become text nodes, so a user's names stay text.

export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.map((name) => `fx-${name}`));
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function button(selector, text, onclick, properties = {}) {
  return h(`button${selector}`, { type: "button", onclick, ...properties }, text);
}

export function checkbox(text, onchange, checked = false) {
  const input = h("input", { type: "checkbox", checked, onchange: () => onchange(input.checked) });
  return h("label.check", {}, input, text);
}

// A saved page offers cards that it `lacks` too, and gives the call for the one that is `wanted`.
export function cardChoice({ card, cards, lacks = [], wanted = undefined }, choose) {
  const option = (name) => h("option", { value: name, selected: name === (wanted ?? card) }, name, lacks.includes(name) && " (not stored)");
  const select = h("select", { "aria-label": "Card", onchange: () => choose(select.value) }, cards.map(option));
  return h("label.check", {}, "Card", select);
}

// What a saved page shows in place of what was asked for, and the call that gives that.
export function noticeOf(notice) {
  return notice && [h("p.warning", {}, notice.text, " In Python:"), h("pre.expression", {}, notice.call)];
}

export function copyButton(text, source) {
  const copy = async () => {
    getSelection().selectAllChildren(source());
    // The clipboard API is missing on a remote server without TLS.
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else document.execCommand("copy");
  };
  return button(".button", "Copy", copy);
}

export function saveAs(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// Replaces an element's content without dropping keyboard focus out of it.
export function refill(element, ...children) {
  const controls = () => [...element.querySelectorAll("button, input, select")];
  const position = controls().indexOf(document.activeElement);
  const name = document.activeElement?.textContent;
  fill(element, children);
  if (position < 0) return;
  const same = controls()[position];
  (same?.textContent === name ? same : element).focus({ preventScroll: true });
}
