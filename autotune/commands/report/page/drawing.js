// Elements, numbers and charts. Text only ever enters the page as text nodes.
const content = JSON.parse(document.getElementById("content").textContent);
const BASELINES = { eager: "eager PyTorch", compile: "torch.compile", default: "default config" };
const byId = (id) => document.getElementById(id);
const views = new Map();

/** `element("p.muted", "text", child)`. Children that are null or false are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
const number = (value) => value.toLocaleString("en", value < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const microseconds = (value) => (value ? `${value < 100 ? value.toFixed(2) : number(value)}\u00a0µs` : "–");
const ratio = (value) => (value ? `${value.toFixed(value < 100 ? 2 : 0)}×` : "–");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const speedup = (workload, baseline) => (workload.time && workload.peers[baseline] / workload.time) || null;
const failedTrials = (workload) => sum(workload.failures.map((each) => each.count));

/** Draws a chart of charts.yaml at the width that its box has now. `adjust` may edit the specification first. */
async function draw(box, name, datasets, adjust = () => {}) {
  const holder = element("div");
  box.replaceChildren(...(datasets.rows.length ? [holder] : []));
  for (const [shown, view] of views) if (!shown.isConnected && views.delete(shown)) view.finalize();
  if (!datasets.rows.length) return null;
  const chart = { ...structuredClone(content.charts[name]), config: content.charts.config, datasets: structuredClone(datasets) };
  if (!chart.facet) Object.assign(chart, { width: box.clientWidth, autosize: { type: "fit-x", contains: "padding" } });
  adjust(chart, box.clientWidth);
  const theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const drawn = await vegaEmbed(holder, chart, { actions: false, renderer: "svg", mode: "vega-lite", tooltip: { theme } });
  views.set(holder, drawn);
  return drawn.view;
}
