// Elements, numbers and charts. Text only ever enters the page as text nodes.
const content = JSON.parse(document.getElementById("content").textContent);
const BASELINES = { eager: "eager PyTorch", compile: "torch.compile", default: "default config" };
const BASELINE_COLOURS = content.charts.distribution.layer[0].encoding.color.scale.range;
const byId = (id) => document.getElementById(id);
const PALETTE = content.charts.config.range.category;
const views = new Map();

/** `element("p.muted", "text", child)`. Children that are null or false are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat(2).filter(Boolean));
  return made;
}

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
const number = (value) => value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const microseconds = (value) => (value ? `${value < 100 ? value.toFixed(2) : number(value)}\u00a0µs` : "–");
const precise = (value) => (value ? value.toLocaleString("en", value < 1000 ? { minimumSignificantDigits: 4, maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 }) : "–");
// A loss never reads as 1.00×.
const ratio = (value) => (value >= 0.995 && value < 1 ? Math.min(value, 0.999).toFixed(3) : value.toFixed(value < 0.1 ? 3 : value < 100 ? 2 : 0)) + "×";
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (rows, field) => [...new Set(rows.map((each) => each[field]))];
const failedTrials = (workload) => sum(workload.failures.map((each) => each.count));
const panel = (title, note, ...children) => element("div", element("h3", title), element("p.muted", withCode(note)), ...children);
const listing = (kind, ...text) => Object.assign(element(`pre.${kind}`, text), { tabIndex: 0 });

/** A mark on a track, between two places from 0 to 1. */
function span(selector, from, to) {
  const mark = element(selector);
  Object.assign(mark.style, { left: `${100 * Math.min(from, to)}%`, width: `${100 * Math.abs(to - from)}%` });
  return mark;
}

/** Gives each name's `label` and `colour`. If there are too many, the rarest are all "others", so no colour misleads. */
function colours(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  const commonest = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a));
  const own = commonest.slice(0, PALETTE.length - (counts.size > PALETTE.length)).sort();
  return (name) => (own.includes(name) ? { label: name, colour: PALETTE[own.indexOf(name)] } : { label: "others", colour: PALETTE.at(-1) });
}

/** Unlike Vega's, it wraps and cuts no name. */
function legend(rows) {
  const labels = new Map(rows.map((each) => [each.colour, each.label]));
  return [...labels].sort(([, a], [, b]) => (a === "others") - (b === "others") || a.localeCompare(b)).map(([colour, label]) => {
    const swatch = element("i");
    swatch.style.background = colour;
    return element("span", swatch, label);
  });
}

/** Draws a chart of charts.yaml at the width that its box has now. `adjust` may edit the specification first. */
async function draw(box, name, datasets, adjust = () => {}) {
  const holder = element("div");
  box.replaceChildren(...(datasets.rows.length ? [holder] : []));
  for (const [shown, view] of views) if (!shown.isConnected && views.delete(shown)) view.finalize();
  if (!datasets.rows.length) return null;
  const chart = { ...structuredClone(content.charts[name]), config: content.charts.config, datasets: structuredClone(datasets) };
  Object.assign(chart, { width: box.clientWidth, autosize: { type: "fit-x", contains: "padding" } });
  adjust(chart);
  const theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const drawn = await vegaEmbed(holder, chart, { actions: false, renderer: "svg", mode: "vega-lite", tooltip: { theme } });
  views.set(holder, drawn);
  return drawn.view;
}
