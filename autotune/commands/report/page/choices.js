// What the menus offer for a device, and which workloads a choice of them shows.
const PAGE_SIZE = 20;
const PEERS = { best: "PyTorch's best", ...BASELINES, default: "the default config" };

const fasterPeer = ({ peers }) => (peers.compile && !(peers.eager < peers.compile) ? "compile" : "eager");
const speedup = (workload, peer) => (workload.time && workload.peers[peer === "best" ? fasterPeer(workload) : peer] / workload.time) || null;
const isSlower = (workload, peer, than = 1) => (speedup(workload, peer) ?? 1) < than;

function peersOf({ workloads }) {
  const timed = Object.keys(BASELINES).filter((peer) => workloads.some((each) => speedup(each, peer)));
  return timed.includes("eager") && timed.includes("compile") ? ["best", ...timed] : timed;
}

/** Each menu maps a value of the address to its `label`, and to a `test` or a `rank`. */
function menusOf(device) {
  const { workloads } = device;
  const op = new Map([["", { label: "All ops", test: () => true }]]);
  for (const family of distinct(workloads, "family").sort()) {
    const ops = distinct(workloads.filter((each) => each.family === family), "op");
    if (ops.length > 1) op.set(`family:${family}`, { group: family, label: `All of ${family}`, test: (each) => each.family === family });
    for (const name of ops) op.set(name, { group: family, label: name, test: (each) => each.op === name });
  }
  const peers = peersOf(device);
  const only = new Map([
    ["", { label: "All workloads", test: () => true }],
    ...peers.map((peer) => [`slower-${peer}`, { label: `Slower than ${PEERS[peer]}`, test: (each) => isSlower(each, peer), peer }]),
    ["failures", { label: "With failed trials", test: failedTrials }],
    ["untuned", { label: "With no winner", test: (each) => !each.winner }],
    ["stale", { label: "With a stale winner", test: (each) => each.status === "stale" }],
  ]);
  const order = new Map([
    ["", { label: "As listed", rank: () => 0 }],
    ...peers.flatMap((peer) => [
      [`worst-${peer}`, { label: `Least speed-up over ${PEERS[peer]} first`, rank: (each) => speedup(each, peer) ?? Infinity, peer }],
      [`most-${peer}`, { label: `Most speed-up over ${PEERS[peer]} first`, rank: (each) => -speedup(each, peer), peer }],
    ]),
    ["longest", { label: "Longest first", rank: (each) => -each.time }],
    ["failures", { label: "Most failed trials first", rank: (each) => -failedTrials(each) }],
  ]);
  return { op, only, order };
}

const DEVICES = new Map(content.devices.map((each) => [each.name, { ...each, menus: menusOf(each) }]));
const nameOf = ({ op, id }) => `${op}/${id}`;

/** `named` are those that the text and the op allow, and `shown` those of them that are listed, in order. */
function select(view) {
  const { workloads, menus } = DEVICES.get(view.device);
  const words = view.q.toLowerCase().replaceAll("×", "x").split(/\s+/);
  const named = workloads.filter((each) => menus.op.get(view.op).test(each) && words.every((word) => `${each.op} ${each.id}`.toLowerCase().includes(word)));
  const { rank } = menus.order.get(view.order);
  return { named, shown: named.filter(menus.only.get(view.only).test).sort((a, b) => rank(a) - rank(b) || 0) };
}

const pageOf = (shown, name) => Math.floor(shown.findIndex((each) => nameOf(each) === name) / PAGE_SIZE) + 1;
const pageCount = (shown) => Math.max(Math.ceil(shown.length / PAGE_SIZE), 1);
