// The address holds all that the reader has chosen, so a reload, Back and a pasted address give the same page.
const FIRST_VIEW = { device: content.devices[0].name, q: "", op: "", only: "", order: "", page: 1, open: [] };

function addressOf(view) {
  const fields = new URLSearchParams(DEVICES.size > 1 ? { device: view.device } : {});
  for (const name of ["q", "op", "only", "order", "page"]) if (view[name] !== FIRST_VIEW[name]) fields.set(name, view[name]);
  for (const name of view.open) fields.append("open", name);
  return String(fields).replaceAll("%2F", "/").replaceAll("%3A", ":");
}

/** An address may be of an earlier report, or cut short. `unknown` are the parts of it that this report lacks. */
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const [view, unknown] = [{ ...FIRST_VIEW, q: fields.get("q") ?? "", open: [] }, []];
  for (const name of fields.keys()) if (!Object.hasOwn(FIRST_VIEW, name)) unknown.push(["part", name]);
  for (const [name, noun] of Object.entries({ device: "device", op: "op", only: "filter", order: "order" })) {
    const [value, known] = [fields.get(name), name === "device" ? DEVICES : DEVICES.get(view.device).menus[name]];
    if (known.has(value)) view[name] = value;
    else if (value) unknown.push([noun, value]);
  }
  const { shown } = select(view);
  const page = Number(fields.get("page") ?? 1);
  if (Number.isInteger(page) && page >= 1 && page <= pageCount(shown)) view.page = page;
  else unknown.push(["page", fields.get("page")]);
  for (const name of new Set(fields.getAll("open"))) {
    if (pageOf(shown, name)) view.open.push(name);
    else unknown.push(["listed workload", name]);
  }
  if (view.open.length) view.page = pageOf(shown, view.open.at(-1)); // it may have moved since
  return { view, unknown };
}

/** The entry's state tells a return to it from a new arrival. */
function writeAddress(view, method) {
  try {
    history[method](true, "", view && `#${addressOf(view)}`);
  } catch {
    // A sandboxed frame, such as a notebook's, has no address to write.
  }
}
