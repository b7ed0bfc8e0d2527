// A winner, its times and its finalists.
const RESOURCES = {
  registers: (count) => counted(count, "register"),
  spill_bytes: (count) => (count ? element("span.bad", `${count.toLocaleString("en")} B spilled`) : "no spills"),
  shared_bytes: (count) => `${count.toLocaleString("en")} B shared`,
  blocks: (count) => counted(count, "block"),
  threads: (count) => counted(count, "thread"),
};

const timeWithInterval = ({ time, interval }) => [`${precise(time)}\u00a0µs`, interval && element("small", interval.map(precise).join(" to "))];
const joined = (parts, separator) => parts.flatMap((part, index) => (index ? [separator, part] : [part]));

function winnerPanel(workload) {
  const { winner, other_config } = workload;
  const another = other_config && element("p.notice", `The benchmark ran ${other_config}, ${winner ? "which is not this winner" : "for which this cache has no winner"}.`);
  if (!winner) return element("div", element("h3", "Times"), another, timesTable(workload));
  return element(
    "div",
    element("h3", "Winner"),
    element("div.chips", winner.config.map(([name, value]) => element("span.chip", element("small", `${name} `), value))),
    element("p.check", `It ${winner.check}. ${winner.given ? "It was tuned on given tensors. " : ""}${winner.sizes ?? ""}`),
    element("p.muted", `For ${winner.arguments.join("; ")}.`),
    another,
    timesTable(workload),
    winner.loss && element("p", withCode(`PyTorch serves a call with no gradients, unless \`allow_torch\` is off. In the finals, ${winner.loss}.`)),
  );
}

/** A column for each run, since times compare only within one. */
function timesTable(workload) {
  const { winner, other_config, benchmarked } = workload;
  const between = (test) => winner.finalists.find(test)?.between;
  const runs = [
    benchmarked && { ...workload, title: "benchmark", ours: other_config ? "other" : "winner" },
    winner && { ...winner, title: ["finals of tuning", element("small", winner.tuned_at), winner.timed_at && element("small", winner.timed_at)], ours: "winner" },
    winner?.middle && {
      title: ["mid-range", element("small", winner.tuned_at), element("small", winner.middle)],
      ours: "winner",
      time: between((each) => each.won),
      peers: { eager: winner.torch_between, default: between((each) => each.time === winner.peers.default) },
    },
  ].filter(Boolean);
  const names = { winner: "the winner", other: "the benchmark's config", ...BASELINES, ...(winner?.drop_in && { eager: "its ref_prog" }) };
  const rows = Object.entries(names).map(([key, name]) => {
    const cells = runs.map((run) => (run.ours === key ? run.time && timeWithInterval(run) : run.peers[key] && timeWithInterval({ time: run.peers[key] })));
    const head = element("th", name, !BASELINES[key] && element("small", "95% interval"));
    return cells.some(Boolean) && element("tr", head, cells.map((cell) => element("td", cell || "–")));
  });
  return element("table.times", element("tr", element("th.muted", "median time"), runs.map((run) => element("th", run.title))), rows);
}

function finalistsPanel(winner) {
  const finalists = [...winner.finalists].sort((a, b) => a.judged - b.judged || b.won - a.won);
  const ends = finalists.flatMap((each) => [each.time, ...each.interval]).filter(Boolean);
  const defaults = finalists.filter((each) => each.time === winner.peers.default); // only its time is recorded
  const [least, most] = [Math.min(...ends), Math.max(...ends)];
  const place = (time) => (most > least ? Math.log((time ?? least) / least) / Math.log(most / least) : 0.5);
  const chosen = new Map(winner.config);
  const rows = finalists.map((each, index) => {
    const knobs = each.config.map(([name, value]) => element("code", element(chosen.get(name) === value ? "span" : "b", `${name}=${value}`)));
    const tags = [each.won && "winner", !index && winner.why && "fastest", defaults.length === 1 && defaults[0] === each && "default", each.barrier && "grid barrier"];
    const track = element("span.track", span("i.interval", ...each.interval.map(place)), span("i.tick", place(each.time), place(each.time)));
    const config = element("div", knobs.length ? joined(knobs, " ") : "no knobs", tags.map((tag) => tag && element(tag === "winner" ? "span.badge.plain.good" : "span.badge.plain", tag)), resourcesLine(each));
    const between = winner.middle && element("small", each.between ? `mid-range ${precise(each.between)}` : "not valid mid-range");
    return element(each.won ? "div.finalist.won" : "div.finalist", config, track, element("div", timeWithInterval(each), between));
  });
  const lacksResources = !DEVICES.get(view.device).cpu && winner.command && finalists.some((each) => !each.launches);
  const order = winner.middle && ` They are in order of the mean of that time, at ${winner.timed_at}, and the mid-range one, at ${winner.middle}.`;
  return panel(
    "Finalists",
    `Each one's median time in the finals of tuning, and its 95% interval.${order} Knobs that differ from the winner's are in bold.`,
    winner.why && element("p.why", withCode(winner.why)),
    rows,
    lacksResources && element("p.muted.after", `Registers, spills and shared memory come with the binaries. ${winner.source ? `${winner.remedy}, and make the report again.` : "The command under Generated source builds them."}`),
    lacksResources && winner.source && listing("message.command", winner.command),
  );
}

function resourcesLine({ resources, launches }) {
  const parts = Object.entries(resources).map(([name, count]) => RESOURCES[name](count));
  return parts.length && element("small.resources", launches > 1 && `The most in any of ${launches} launches: `, joined(parts, ", "));
}
