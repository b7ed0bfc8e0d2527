// Shows a view, and makes the next one of what the reader does.
let view = FIRST_VIEW;
let isTyping = false;
const lastDrawn = new Map();

/** A step of the reader's, to which Back returns. A run of typing is one step. */
function go(changes, types = false) {
  const next = { ...view, ...changes };
  if (addressOf(next) === addressOf(view)) return;
  writeAddress(next, types && isTyping ? "replaceState" : "pushState");
  [view, isTyping] = [next, types];
  show();
}

const narrow = (changes, types) => go({ q: byId("search").value, page: 1, open: [], ...changes }, types);

function toggled(name, isOpen) {
  if (isOpen !== view.open.includes(name)) go({ open: isOpen ? [...view.open, name] : view.open.filter((each) => each !== name) });
}

function reveal(workload) {
  go({ page: pageOf(select(view).shown, nameOf(workload)), open: [nameOf(workload)] });
  scrollToWorkload(nameOf(workload));
}

function followAddress() {
  const [found, isNew] = [readAddress(), !history.state];
  [view, isTyping] = [found.view, false];
  show(found.unknown);
  writeAddress(undefined, "replaceState");
  if (isNew && !found.unknown.length) scrollToWorkload(view.open.at(-1)); // else the browser returns to where it was
}

/** Charts take a while, so each part is drawn only when what it shows has changed. */
function ifChanged(part, inputs, work) {
  const key = JSON.stringify([innerWidth, view.device, view.q, view.op, view.only, ...inputs]);
  if (lastDrawn.get(part) !== key) work();
  lastDrawn.set(part, key);
}

function show(unknown = []) {
  const [device, { named, shown }] = [DEVICES.get(view.device), select(view)];
  showMenus(device, named);
  showNotices(shown, unknown);
  for (const part of document.querySelectorAll("main > :not(#notices)")) part.hidden = !shown.length;
  ifChanged("figures", [], () => {
    showHeadings(device);
    showFigures(device, shown);
    showCeilings(device, shown);
  });
  ifChanged("list", [view.order, view.page], () => {
    const peer = device.menus.order.get(view.order).peer ?? device.menus.only.get(view.only).peer;
    showList(shown.slice((view.page - 1) * PAGE_SIZE, view.page * PAGE_SIZE), peer);
    showPagers(view.page, shown);
  });
  showOpen(view.open);
}

function showMenus(device, named) {
  byId("device").value = view.device;
  if (byId("search").value !== view.q) byId("search").value = view.q;
  for (const [name, menu] of Object.entries(device.menus)) {
    const box = byId(name);
    box.replaceChildren();
    for (const [value, { label, group, test }] of menu) {
      if (group && box.lastChild.label !== group) box.append(Object.assign(element("optgroup"), { label: group }));
      (group ? box.lastChild : box).append(new Option(name === "only" ? `${label} (${named.filter(test).length})` : label, value));
    }
    box.value = view[name];
  }
}

function showNotices(shown, unknown) {
  const stale = shown.filter((each) => each.status === "stale").length;
  const lacking = unknown.slice(0, 4).map(([noun, value]) => `no ${noun} “${value.slice(0, 200)}”`);
  const reset = Object.assign(element("button", "Show all"), { onclick: () => narrow({ q: "", op: "", only: "" }) });
  const notices = [
    lacking.length && `A part of the address was left out, since this report has ${lacking.join(", and ")}.`,
    stale && withCode(`Stale: ${counted(stale, "winner")}, from before a template, a tolerance or TileLang changed. Run \`autotune tune\` again.`),
    !shown.length && ["No workload matches the filter. ", reset],
  ];
  byId("notices").replaceChildren(...notices.filter(Boolean).map((parts) => element("p.notice", parts)));
}

function showHeadings(device) {
  document.title = `autotune report: ${device.hardware}`;
  byId("hardware").textContent = device.hardware;
  byId("software").textContent = device.software;
  const source = device.benchmarked ? "the benchmark, and from the finals of tuning for workloads that it lacks" : "the finals of tuning. `--bench` adds torch.compile";
  const best = peersOf(device).includes("best") ? " PyTorch's best is the faster of eager and torch.compile." : "";
  byId("timing").replaceChildren(...withCode(`Each baseline's time over ours, so more than 1× is a gain. Times are from ${source}.${best}`));
}

function showFigures(device, shown) {
  const tile = (name, figure, note, tag = "div") => element(`${tag}.tile`, element("span.muted", name), element("strong", figure), element("span.muted", note));
  const count = (test) => shown.filter(test).length.toLocaleString("en");
  const [tiles, rows] = [[], []];
  Object.entries(BASELINES).forEach(([peer, baseline], index) => {
    const gains = shown.map((each) => speedup(each, peer)).filter(Boolean);
    if (gains.length) tiles.push(tile(`Over ${baseline}`, ratio(Math.exp(sum(gains.map(Math.log)) / gains.length)), `geometric mean of ${gains.length}`));
    if (shown.length > PAGE_SIZE) rows.push(...gains.map((gain) => ({ baseline, speedup: gain, label: `over ${baseline}`, colour: BASELINE_COLOURS[index] })));
  });
  const torch = peersOf(device).find((peer) => peer !== "default");
  if (torch) {
    const clearly = `${count((each) => isSlower(each, torch, 0.98))} by more than 2%`;
    const slower = tile(`Slower than ${PEERS[torch]}`, count((each) => isSlower(each, torch)), clearly, "button");
    tiles.push(Object.assign(slower, { id: "slower", onclick: () => showSlower(torch) }));
  }
  const searches = [...new Map(shown.map((each) => [each.key ?? each, each])).values()]; // rows may share one
  const total = (of) => sum(searches.map(of)).toLocaleString("en");
  const elsewhere = searches.some(trialsElsewhere) ? `; ${total(trialsElsewhere)} more ran elsewhere` : "";
  byId("tiles").replaceChildren(
    ...tiles,
    tile("Workloads", count(() => true), `${count((each) => each.winner)} with a winner`),
    tile("Trials in this cache", total((each) => each.trials), `${total(failedTrials)} failed${elsewhere}`),
  );
  byId("legend").replaceChildren(...legend(rows));
  draw(byId("distribution"), "distribution", { rows });
}

function showSlower(peer) {
  narrow({ only: `slower-${peer}`, order: `worst-${peer}` });
  byId("only").focus();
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
  if (drawnWidth !== innerWidth) show();
  drawnWidth = innerWidth;
}));
addEventListener("popstate", followAddress);
byId("device").append(...content.devices.map((each) => new Option(each.hardware, each.name)));
byId("device").hidden = DEVICES.size < 2;
byId("device").onchange = ({ target }) => {
  const { menus } = DEVICES.get(target.value);
  const lacking = Object.keys(menus).filter((name) => !menus[name].has(view[name]));
  narrow({ device: target.value, ...Object.fromEntries(lacking.map((name) => [name, ""])) });
};
for (const name of ["op", "only", "order"]) byId(name).onchange = ({ target }) => narrow({ [name]: target.value });
byId("search").oninput = whenSettled(() => byId("search").value !== view.q && narrow({}, true));
byId("filters").onsubmit = (event) => event.preventDefault();
followAddress();
