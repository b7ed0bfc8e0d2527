// A workload's row, and what opens under it. That is made only when opened, so hundreds of rows cost little.
const STOPS = {
  exhausted: "The search tried every valid config.",
  floor: "The search stopped at the floor.",
  converged: "The search stopped when nothing improved.",
  budget: "The search used up its trials.",
  time: "The search ran out of time.",
  shared: "It took the winner of an equal workload.",
};
const CAUSES = {
  build: "did not build",
  wrong: "gave a wrong result",
  error: "raised when run",
  crash: "crashed",
  timeout: "took too long",
  memory: "ran out of memory or disk",
};
const BADGES = { stale: "stale", unknown: "op not imported", untuned: "no winner" };

function workloadRow(workload) {
  const failed = failedTrials(workload);
  const gains = Object.keys(BASELINES).map((baseline) => speedup(workload, baseline));
  const badge = BADGES[workload.status];
  const row = element(
    "details.workload",
    element(
      "summary.row",
      element("span", element("span.muted", `${workload.op} `), element("b", workload.id), badge && element("span.badge", badge)),
      element("span", microseconds(workload.time)),
      gains.map((gain) => element(gain > 1.02 ? "span.good" : gain && gain < 0.98 ? "span.bad" : "span.muted", ratio(gain))),
      element("span", String(workload.trials), failed && element("span.bad", ` (${failed})`)),
    ),
  );
  row.addEventListener("toggle", () => {
    workload.open = row.open;
    if (row.open && row.children.length === 1) openWorkload(row, workload);
  });
  row.open = Boolean(workload.open);
  return row;
}

const panel = (title, note, ...children) => element("div", element("h3", title), element("p.muted", withCode(note)), ...children);

function openWorkload(row, workload) {
  const { winner, progress } = workload;
  const [progressBox, finalistsBox] = [element("div.chart.progress"), element("div.chart.finalists")];
  const searched = progress.length ? `Each trial that passed, and the best so far. ${STOPS[winner?.stop] ?? ""}` : "No trial that passed is in this cache.";
  row.append(
    element(
      "div.detail",
      workload.notes.map((note) => element("p.notice", `Note: ${note}.`)),
      winner && winnerPanel(workload),
      element(
        "div.pair",
        panel("Search", searched, progressBox),
        knobsPanel(workload.knobs),
        winner && panel("Finalists", "Timed again in turns: the median and its 95% confidence interval.", finalistsBox),
        failuresPanel(workload),
      ),
      winner && sourcePanel(winner),
    ),
  );
  draw(progressBox, "progress", { rows: progress }, (chart) => {
    if (!progress[0].strategy) chart.layer[1].encoding.color.legend = null;
  });
  const finalists = (winner?.finalists ?? []).map((each) => ({ ...each, text: microseconds(each.time) }));
  draw(finalistsBox, "finalists", { rows: finalists }, (chart) => (chart.height *= finalists.length));
}

function winnerPanel({ winner, time, interval, peers }) {
  const ours = `${microseconds(time)}${interval ? ` (${interval.map(microseconds).join(" to ")})` : ""}`;
  const others = Object.entries(BASELINES).flatMap(([key, name]) => (peers[key] ? `${name} ${microseconds(peers[key])}` : []));
  return element(
    "div",
    element("h3", "Winner"),
    element("div.chips", winner.config.map(([name, value]) => element("span.chip", element("small", `${name} `), value))),
    element("p", [ours, ...others].join(" · ")),
    element("p.muted", `Tuned on ${winner.tuned_at} for ${winner.arguments.join(", ")}. It ${winner.check}.`),
  );
}

function knobsPanel(knobs) {
  const rows = knobs.map(({ name, importance, values }) => {
    const bar = element(importance === null ? "div" : "div.bar");
    bar.style.width = `${100 * importance}%`;
    const share = element("span.muted", importance !== null && `${Math.round(100 * importance)}%`);
    return element("div.knob", element("div", element("code", name), element("div", bar), share), element("div.chips", values.map(valueChip)));
  });
  const note = "Bars give each knob's share of the variation in time, within the winning strategy. Beside each value is how much slower its best trial was.";
  return panel("Which knobs mattered", knobs.length ? note : "No knob took more than one value.", rows);
}

function valueChip({ value, loss, trials, chosen }) {
  const text = loss === 0 ? "best" : loss < 1 ? `+${(100 * loss).toFixed(loss < 0.1 ? 1 : 0)}%` : `${(1 + loss).toFixed(1)}×`;
  const chip = element(chosen ? "span.chip.chosen" : "span.chip", value, element("small", ` ${text}`));
  chip.style.background = `color-mix(in srgb, #ef6a4c ${Math.min(Math.round(35 * loss), 30)}%, var(--well))`;
  chip.title = counted(trials, "trial");
  return chip;
}

function failuresPanel(workload) {
  const causes = workload.failures.map(({ cause, count, messages }) =>
    element(
      "details.fold",
      element("summary", element("b.bad", cause), `: ${counted(count, "config")} ${CAUSES[cause] ?? "failed"}`),
      element("pre.message", messages.map(([message, configs]) => [message, ...configs].join("\n  · ")).join("\n\n")),
    ),
  );
  return panel("Failed trials", `${failedTrials(workload) || "None"} of ${counted(workload.trials, "trial")}.`, causes);
}

function sourcePanel({ source, no_source }) {
  if (!source) return panel("Generated source", no_source);
  const listing = element("pre.source");
  listing.tabIndex = 0;
  const packed = new Blob([Uint8Array.from(atob(source), (character) => character.charCodeAt(0))]);
  new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).text().then((text) => listing.append(text));
  return panel("Generated source", "What TileLang made of the winner.", listing);
}
