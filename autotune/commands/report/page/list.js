// The list of workloads, with their speed-ups as bars. It is text, so it has one order, wraps, and takes the keyboard.
const BADGES = { stale: "stale", unknown: "op not imported", untuned: "no winner" };

function showList(workloads, rankedBy) {
  const logs = workloads.flatMap((each) => Object.keys(BASELINES).map((peer) => Math.log(speedup(each, peer) ?? 1)));
  const [least, most] = [Math.min(...logs, -0.4), Math.max(...logs, 0.4)]; // or a gain of 1% could fill the row
  const place = (gain) => (Math.log(gain) - least) / (most - least);
  byId("workloads").replaceChildren(...workloads.map((each) => workloadRow(each, place, rankedBy === "best" ? fasterPeer(each) : rankedBy)));
}

function workloadRow(workload, place, rankedBy) {
  const badges = [BADGES[workload.status], workload.winner && workload.other_config && "times of another config"];
  const gains = Object.keys(BASELINES).map((peer, index) => {
    const gain = speedup(workload, peer);
    if (!gain) return null;
    const bar = span("i", place(1), place(gain));
    bar.style.background = BASELINE_COLOURS[index];
    const track = element("span.track", bar, span("i.tick", place(1), place(1)));
    return element(peer === rankedBy ? "span.gain.ranked" : "span.gain", element("span", peer), track, element(gain > 1.02 ? "span.good" : gain < 0.98 ? "span.bad" : "span", ratio(gain)));
  });
  const row = element(
    "details.workload",
    element(
      "summary.row",
      element("span", element("span.muted", `${workload.op} `), element("b", workload.id), badges.map((text) => text && element("span.badge", text))),
      element("span", microseconds(workload.time)),
      element("span", gains),
      trialsCell(workload),
    ),
  );
  row.dataset.name = nameOf(workload);
  row.fill = () => row.children.length === 1 && openWorkload(row, workload);
  row.ontoggle = () => row.isConnected && toggled(row.dataset.name, row.open);
  return row;
}

function trialsCell(workload) {
  const [failed, elsewhere] = [failedTrials(workload), trialsElsewhere(workload)];
  if (elsewhere && !failed) return element("span.muted", `${workload.winner.searched} elsewhere`);
  return element("span", counted(workload.trials, "trial"), failed && element("div.bad", `${failed} failed`));
}

function showOpen(names) {
  for (const row of byId("workloads").children) {
    row.open = names.includes(row.dataset.name);
    if (row.open) row.fill();
  }
}

function scrollToWorkload(name) {
  const row = [...byId("workloads").children].find((each) => each.dataset.name === name);
  row?.scrollIntoView();
  row?.firstChild.focus({ preventScroll: true });
}

function showPagers(page, shown) {
  const first = (page - 1) * PAGE_SIZE;
  for (const pager of document.querySelectorAll(".pager")) {
    const [label, previous, next] = pager.children;
    pager.hidden = pageCount(shown) === 1;
    label.textContent = `${first + 1}–${Math.min(first + PAGE_SIZE, shown.length)} of ${number(shown.length)}`;
    for (const [button, to] of [[previous, page - 1], [next, page + 1]]) {
      const exists = to >= 1 && to <= pageCount(shown);
      button.setAttribute("aria-disabled", !exists); // a disabled button would drop the keyboard's focus
      button.onclick = () => exists && turnTo(to, pager);
    }
  }
}

function turnTo(page, pager) {
  go({ page, open: [] });
  if (pager.parentNode === byId("list-head")) return;
  byId("list-head").scrollIntoView();
  byId("workloads").querySelector("summary").focus({ preventScroll: true });
}
