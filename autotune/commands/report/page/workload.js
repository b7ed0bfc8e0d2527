// What opens under a workload's row. That is made only when opened, so hundreds of rows cost little.
const STOPS = {
  exhausted: "The search tried every valid config.",
  floor: "The search stopped at the floor.",
  converged: "The search stopped when nothing improved.",
  budget: "The search used up its trials.",
  time: "The search ran out of time.",
  faults: "The search was cut short by faults of the machine.",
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

function openWorkload(row, workload) {
  const { winner, progress, trials } = workload;
  const styleOf = colours(progress.map((each) => each.strategy));
  const points = progress.map((each) => ({ ...each, ...styleOf(each.strategy) }));
  const box = element("div.chart.progress");
  const isWhole = !trialsElsewhere(workload);
  const timed = winner?.middle ? `as the mean of its times at ${winner.timed_at} and at ${winner.middle}` : "as the search timed it";
  const passed = points.length > 1 ? `Each trial that passed, ${timed}, and the best so far.` : `One trial passed, in ${microseconds(points[0]?.time)} ${timed}.`;
  const untried = isWhole && !workload.was_tried && "The winner had no trial here: an earlier search brought it to the finals.";
  const chart = points.length > 1 && [progress[0].strategy && element("div.legend", legend(points)), box];
  const search = () => panel("Search", [passed, STOPS[winner?.stop], untried].filter(Boolean).join(" "), chart);
  row.append(
    element(
      "div.detail",
      workload.notes.map((note) => element("p.notice", withCode(`Note: ${note}.`))),
      (winner || workload.benchmarked) && winnerPanel(workload),
      winner && finalistsPanel(winner),
      (!trials || !isWhole) && absentTrialsPanel(workload),
      trials && element("div.pair", progress.length > (isWhole ? 0 : 1) && search(), workload.knobs.length && knobsPanel(workload.knobs)),
      (failedTrials(workload) || (trials && isWhole)) && failuresPanel(workload),
      winner && sourcePanel(winner),
    ),
  );
  if (box.isConnected) draw(box, "progress", { rows: points }, ({ encoding }) => (encoding.x.axis.tickCount = Math.min(points.at(-1).trial - points[0].trial, 8) || 1));
}

const trialsElsewhere = ({ winner, trials }) => Math.max((winner?.searched ?? 0) - trials, 0);

function absentTrialsPanel(workload) {
  const { winner, trials } = workload;
  if (!winner) return panel("Trials", "This cache has none. `autotune tune` searches it.");
  const missing = trials ? `This cache has only ${trials} of its trials.` : "Its trials are not in this cache.";
  const facts = [winner.shipped && "This winner was shipped.", winner.searched && `It took ${counted(winner.searched, "trial")}.`].filter(Boolean).join(" ");
  const again = winner.drop_in ? "run its script with an empty cache" : `run \`autotune tune --force\` on ${winner.manifest ? "the manifest below" : "its manifest"}`;
  const elsewhere = winner.shipped ? "" : " Or `autotune cache import` an export of the cache that it was tuned in.";
  return panel(
    "Trials",
    `${facts} ${missing} To see a search, which knobs mattered and what failed, ${again}, on this device.${elsewhere}`,
    winner.manifest && element("details.fold", element("summary", "A manifest of this workload"), listing("message.manifest", winner.manifest)),
  );
}

function knobsPanel(knobs) {
  const rows = knobs.map(({ name, importance, values }) => {
    const bar = element(importance === null ? "div" : "div.bar");
    bar.style.width = `${100 * importance}%`;
    const share = element("span.muted", importance !== null && `${Math.round(100 * importance)}%`);
    return element("div.knob", element("div", element("code", name), element("div", bar), share), element("div.chips", values.map(valueChip)));
  });
  const bars = knobs.some((each) => each.importance !== null) ? " Bars give each knob's share of the variation in time, within the winning strategy." : "";
  const note = `Beside each value is how much slower its best trial was.${bars}`;
  return panel("Which knobs mattered", note, rows);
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
      listing("message", messages.map(([message, configs]) => [message, ...configs].join("\n  · ")).join("\n\n")),
    ),
  );
  return panel("Failed trials", causes.length ? `${failedTrials(workload)} of ${counted(workload.trials, "trial")}.` : "None.", causes);
}

function sourcePanel({ source, remedy, command }) {
  if (!source) return panel("Generated source", `${command ? "It is not in this cache. " : ""}${remedy}, and make the report again.`, command && listing("message.command", command));
  const text = listing("source");
  const packed = new Blob([Uint8Array.from(atob(source), (character) => character.charCodeAt(0))]);
  new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).text().then((code) => text.append(code));
  return panel("Generated source", "What TileLang made of the winner.", text);
}
