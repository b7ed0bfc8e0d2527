// The filters, the figures and charts over all workloads, and the pages of the list.
const PAGE_SIZE = 20;
const state = { device: null, shown: [], page: 0 };

const overFasterBaseline = (workload) => Math.min(speedup(workload, "eager") ?? Infinity, speedup(workload, "compile") ?? Infinity);
const ORDERS = {
  listed: () => 0,
  worst: overFasterBaseline,
  best: (workload) => 1 / overFasterBaseline(workload) || Infinity,
  longest: (workload) => -workload.time,
  failures: (workload) => -failedTrials(workload),
};

function chooseDevice() {
  const device = (state.device = content.devices[byId("device").selectedIndex]);
  document.title = `autotune report: ${device.hardware}`;
  byId("hardware").textContent = device.hardware;
  byId("software").textContent = device.software;
  const source = device.benchmarked ? "the benchmark, and from tuning for workloads that it lacks" : "the finals of tuning. `--bench` adds torch.compile";
  byId("timing").replaceChildren(...withCode(`Each baseline's time over ours, so more than 1× is a gain. Times are from ${source}.`));
  const ops = [...new Set(device.workloads.map((each) => each.op))];
  byId("op").replaceChildren(new Option("All ops", ""), ...ops.map((op) => new Option(op, op)));
  filter();
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const [op, rank] = [byId("op").value, ORDERS[byId("order").value]];
  state.shown = state.device.workloads
    .filter((each) => (!op || each.op === op) && words.every((word) => `${each.op} ${each.id}`.toLowerCase().includes(word)))
    .sort((a, b) => rank(a) - rank(b) || 0);
  state.page = 0;
  showAll();
}

function showAll() {
  const gains = speedupRows(state.shown);
  showFigures(gains);
  draw(byId("distribution"), "distribution", { rows: state.shown.length > PAGE_SIZE ? gains : [] });
  showPage();
  showCeilings();
}

function speedupRows(workloads) {
  const rows = workloads.flatMap((each) =>
    Object.entries(BASELINES).map(([key, baseline]) => ({ op: each.op, id: each.id, baseline, speedup: speedup(each, key) })),
  );
  return rows.filter((row) => row.speedup);
}

function showFigures(gains) {
  const { shown } = state;
  const tile = (name, figure, note) => element("div.tile", element("span.muted", name), element("strong", figure), element("span.muted", note));
  const { domain, range } = content.charts.speedups.spec.layer[0].encoding.color.scale;
  const [means, legend] = [[], []];
  domain.forEach((baseline, index) => {
    const values = gains.filter((row) => row.baseline === baseline).map((row) => row.speedup);
    if (!values.length) return;
    means.push(tile(`Over ${baseline}`, ratio(Math.exp(sum(values.map(Math.log)) / values.length)), `geometric mean of ${values.length}`));
    const swatch = element("i");
    swatch.style.background = range[index];
    legend.push(element("span", swatch, `over ${baseline}`));
  });
  // Rows of one workload share a search.
  const searches = [...new Map(shown.map((each) => [each.key ?? each, each])).values()];
  byId("legend").replaceChildren(...legend);
  byId("tiles").replaceChildren(
    ...means,
    tile("Workloads", shown.length.toLocaleString("en"), `${shown.filter((each) => each.winner).length} with a winner`),
    tile("Trials", sum(searches.map((each) => each.trials)).toLocaleString("en"), `${sum(searches.map(failedTrials)).toLocaleString("en")} failed`),
  );
  const stale = shown.filter((each) => each.status === "stale").length;
  const notices = [
    stale && `Stale: ${counted(stale, "winner")}, from before a template, a tolerance or TileLang changed. Run \`autotune tune\` again.`,
    !shown.length && "No workload matches the filter.",
  ];
  byId("notices").replaceChildren(...notices.filter(Boolean).map((text) => element("p.notice", withCode(text))));
}

function showPage() {
  const [first, count] = [state.page * PAGE_SIZE, state.shown.length];
  const workloads = state.shown.slice(first, first + PAGE_SIZE);
  for (const pager of document.querySelectorAll(".pager")) {
    const turn = (label, step, disabled) => Object.assign(element("button", label), { disabled, onclick: () => turnPage(pager, step) });
    const parts = [element("span.muted", `${first + 1}–${first + workloads.length} of ${count}`), turn("Previous", -1, !first), turn("Next", 1, first + PAGE_SIZE >= count)];
    pager.replaceChildren(...(count > PAGE_SIZE ? parts : []));
  }
  const heads = ["workload", "time", "over eager", "over compile", "over default", "trials (failed)"];
  byId("workloads").replaceChildren(element("div.row.muted", heads.map((head) => element("span", head))), ...workloads.map(workloadRow));
  draw(byId("speedups"), "speedups", { rows: speedupRows(workloads) }, (chart, width) => {
    chart.params[0].value = Math.min(Math.round(0.42 * width), 230);
    chart.spec.width = width - chart.params[0].value - 16;
  }).then(openOnClick);
}

function turnPage(pager, step) {
  state.page += step;
  showPage();
  pager.children[step < 0 ? 1 : 2].focus();
}

function openOnClick(view) {
  view?.addEventListener("click", (_, item) => {
    const place = state.shown.findIndex((each) => each.op === item?.datum?.op && each.id === item.datum.id);
    if (place < 0) return;
    if (state.page !== Math.floor(place / PAGE_SIZE)) {
      state.page = Math.floor(place / PAGE_SIZE);
      showPage();
    }
    const row = byId("workloads").children[1 + (place % PAGE_SIZE)];
    row.open = true;
    requestAnimationFrame(() => row.scrollIntoView({ behavior: "smooth" }));
  });
}

/** Powers of ten, and over a short range their doubles and halves too. Vega would draw nine lines for each. */
function logTicks([least, most]) {
  const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const steps = high - low > 3 ? [1] : high - low > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
  return Array.from({ length: high - low + 1 }, (_, index) => steps.map((step) => step * 10 ** (low + index))).flat();
}

function showCeilings() {
  const { ceilings, cpu } = state.device;
  const known = state.shown.filter((each) => each.time && each.bytes);
  const point = ({ op, id }, x, y, unit) => ({ op, id, x, y, rate: `${number(y)} ${unit}` });
  const flops = known.filter((each) => each.flops).map((each) => point(each, each.flops / each.bytes, each.flops / each.time / 1e6, "TFLOP/s"));
  const bytes = known.map((each) => point(each, each.bytes, each.bytes / each.time / 1e3, "GB/s"));
  const [roof, level] = [[], []];
  if (ceilings) {
    const ridge = (1e3 * ceilings.tflops) / ceilings.gbps;
    const [intensities, sizes] = [[ridge, ...flops.map((each) => each.x)], bytes.map((each) => each.x)];
    for (const x of [Math.min(...intensities) / 4, ridge, Math.max(...intensities) * 6]) roof.push({ x, y: ceilings.tflops * Math.min(x / ridge, 1) });
    for (const x of [Math.min(...sizes) / 2, Math.max(...sizes) * 2]) level.push({ x, y: ceilings.gbps });
    roof.at(-1).text = `${number(ceilings.tflops)} TFLOP/s`;
    level.at(-1).text = `${number(ceilings.gbps)} GB/s`;
  }
  const line = !ceilings ? "`--bench` adds the device's measured ceilings." : `The line is the measured ceiling${cpu ? ", which data in a warm cache can beat" : ""}.`;
  const plot = (id, rows, roofRows, lacking, x, y) => {
    const left = state.shown.length - rows.length;
    byId(`${id}-note`).replaceChildren(...withCode(`${line}${left ? ` Left out: ${counted(left, "workload")} with no time or no ${lacking}.` : ""}`));
    draw(byId(id), "ceiling", { rows, roof: roofRows }, ({ encoding, layer }) => {
      if (!ceilings) layer.splice(0, 2);
      Object.assign(encoding.x.axis, x);
      encoding.y.title = y;
      for (const name of ["x", "y"]) {
        const values = [...rows, ...roofRows].map((each) => each[name]);
        encoding[name].scale.domain = [Math.min(...values) / 1.5, Math.max(...values) * 1.5]; // one op may have one intensity
        encoding[name].axis.values = logTicks(encoding[name].scale.domain);
      }
    }).then(openOnClick);
  };
  plot("roofline", flops, roof, "count of flops", { title: "flops per byte", format: ",~r" }, "TFLOP/s");
  plot("bandwidth", bytes, level, "count of bytes", { title: "bytes that must move", format: "~s" }, "GB/s");
}

function whenSettled(work) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, 150);
  };
}

let drawnWidth = innerWidth; // a phone's height changes as it scrolls, which needs no drawing
addEventListener("resize", whenSettled(() => {
  if (drawnWidth !== innerWidth) showAll();
  drawnWidth = innerWidth;
}));
byId("device").append(...content.devices.map((each) => new Option(each.hardware)));
byId("device").hidden = content.devices.length < 2;
byId("device").onchange = chooseDevice;
byId("op").onchange = byId("order").onchange = filter;
byId("search").oninput = whenSettled(filter);
byId("filters").onsubmit = (event) => event.preventDefault();
chooseDevice();
