// The entry of a saved page: reads its archive, and puts controls and results round the app.

import { App } from "./app.js";
import { button, checkbox, fill, h, refill } from "./dom.js";
import { Offline } from "./offline.js";

const FORMAT = 1;

async function readArchive() {
  const holder = document.getElementById("archive");
  const format = Number(holder?.dataset.format);
  if (format > FORMAT) throw new Error(`This page's data has format ${format}, and its viewer reads only ${FORMAT}.`);
  try {
    if (format !== FORMAT) throw new Error();
    const bytes = Uint8Array.from(atob(holder.textContent), (character) => character.charCodeAt(0));
    return await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  } catch {
    throw new Error("This file is damaged. Save it again with save_html.");
  }
}

function segments(title, choices, current, choose) {
  const option = ([value, text]) =>
    button("", text, () => choose(value), { "aria-pressed": String(value === current) });
  return h(".segments", { role: "group", "aria-label": title || "Graph" }, title && h("b", {}, title), choices.map(option));
}

function controlsOf(app, backend) {
  const { archive, archives } = backend;
  const { settings, graph, fuser } = app.overview;
  const ours = archives.find((each) => each.fuser.hasRules);
  // For each other fuser, the plan on screen or else the first that the page has.
  const others = new Map([...archives.map((each) => each.fuser).reverse(), fuser].filter((each) => !each.hasRules).map((each) => [each.name, each]));
  const current = fuser.hasRules ? settings : { ...ours.settings[ours.start], ops: fuser.name };
  const rules = ours.controls.slice(0, fuser.hasRules ? undefined : 1).map(([name, title, own]) => {
    const offered = name === "ops" ? [...others.values()] : [];
    const choices = [...own, ...offered.map((each) => [each.name, each.labels.title, each.labels.help])];
    const choose = (value) =>
      others.has(value)
        ? app.act("fuser", { name: value, options: others.get(value).options })
        : app.act("rules", { settings: { ...current, [name]: value } });
    const [, , help] = choices.find(([value]) => value === current[name]);
    return h("div", {}, segments(title, choices, current[name], choose), h("p.muted", {}, help));
  });
  const graphs = Object.keys(archive.graphs).map((name) => [name, name[0].toUpperCase() + name.slice(1)]);
  const hasChoice = graphs.length > 1 && !archive.sequence;
  return [
    rules,
    fuser.toggles.length > 0 && h(".toggles", {}, fuser.toggles.map((toggle) => toggleOf(app, backend, toggle))),
    hasChoice && h(".graphs", {}, segments("", graphs, graph, (name) => app.act("graph", { name }))),
  ];
}

// The page has only those of a fuser's plans that had been made when it was saved.
function toggleOf(app, backend, { name, flipped, label, help }) {
  const { fuser } = app.overview;
  const { [name]: value, ...others } = fuser.options;
  const options = value === flipped ? others : { ...others, [name]: flipped };
  const isStored = Boolean(backend.archiveWith(fuser.name, options));
  const element = checkbox(label, () => app.act("fuser", { name: fuser.name, options }), value === flipped);
  element.firstChild.disabled = !isStored;
  element.title = `${help} (${name})`;
  return (isStored || value === flipped) && element;
}

// The chosen tab stays across a change of rules, if the new rules have it.
function showResults(element, backend, wanted = element.dataset.tab) {
  const results = backend.archive.results[backend.setting];
  if (!results) return fill(element);
  const chosen = wanted in results ? wanted : Object.keys(results)[0];
  element.dataset.tab = wanted ?? chosen;
  const { light, dark, width, table } = backend.archive.pool[results[chosen]];
  const tab = (name) =>
    button(".tab", name, () => showResults(element, backend, name), { "aria-pressed": String(name === chosen) });
  const figures = h(".scrolls");
  figures.innerHTML = table; // escaped by results/tables.py
  refill(element,
    h(".tabs", {}, Object.keys(results).map(tab)),
    h("p.muted.if-narrow", {}, "The plot and the table scroll sideways."),
    h("picture.scrolls", { tabindex: 0 },
      h("source", { srcset: `data:image/png;base64,${dark}`, media: "(prefers-color-scheme: dark)" }),
      h("img", { src: `data:image/png;base64,${light}`, width, alt: `Plot: ${chosen}` }),
    ),
    figures,
  );
}

// A node that the page has no picture for loses its plus or minus sign.
function markFixed(app, backend, note) {
  const foldable = app.graph.items.filter((item) => !["op", "end", "connector"].includes(item.kind));
  const fixed = foldable.filter((item) => backend.toggling(item.key, item.isBox) < 0);
  for (const { heading, element } of fixed) {
    (heading ?? element).classList.add("fx-fixed");
    const hint = element.querySelector("title");
    if (hint) hint.textContent = hint.textContent.replace("\nClick to open", "");
  }
  note.hidden = fixed.every((item) => item.isBox);
}

function followTheme() {
  for (const each of document.querySelectorAll(".fx-app")) each.classList.toggle("fx-dark", darkness.matches);
}

async function start(main) {
  const archive = await readArchive();
  const controls = h(".page-rules");
  const results = h(".page-results");
  const note = h("p.muted", {}, "A folded node with no + opens only in the notebook. Click it for a list of its ops.");
  const backend = new Offline(archive, (overview) => {
    app.show(overview);
    markFixed(app, backend, note);
    refill(controls, controlsOf(app, backend));
    showResults(results, backend);
  });
  const app = new App(backend);
  fill(main, controls, app.element, note, results);
  followTheme();
  backend.repaint();
}

const main = document.querySelector("main");
const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = followTheme;
followTheme();
start(main).catch((error) => fill(main, h("pre.error", { role: "alert" }, error.message)));
