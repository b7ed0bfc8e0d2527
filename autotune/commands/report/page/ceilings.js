// The roofline, and its twin by size.
/** Powers of ten, and over a short range their doubles and halves too. Vega would draw nine lines for each. */
function logTicks([least, most]) {
  const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const steps = high - low > 3 ? [1] : high - low > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 8];
  return Array.from({ length: high - low + 1 }, (_, index) => steps.map((step) => step * 10 ** (low + index))).flat();
}

/** By family, in colours that no filter changes. A few ops of one family are better told apart by op. */
function groupColours(device, shown) {
  const byOp = distinct(shown, "family").length === 1 && distinct(shown, "op").length <= PALETTE.length;
  const groupOf = (workload) => (byOp ? workload.op : workload.family);
  return [groupOf, colours((byOp ? shown : device.workloads).map(groupOf))];
}

function showCeilings(device, shown) {
  const { ceilings, cpu } = device;
  const known = shown.filter((each) => each.time && each.bytes);
  const [groupOf, styleOf] = groupColours(device, shown);
  const point = (each, x, y, unit) => ({ op: each.op, id: each.id, ...styleOf(groupOf(each)), x, y, rate: `${number(y)} ${unit}` });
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
    const left = shown.length - rows.length;
    byId(`${id}-note`).replaceChildren(...withCode(`${line}${left ? ` Left out: ${counted(left, "workload")} with no time or no ${lacking}.` : ""}`));
    byId(`${id}-legend`).replaceChildren(...legend(rows));
    draw(byId(id), "ceiling", { rows, roof: roofRows }, ({ encoding, layer }) => {
      if (!ceilings) layer.splice(0, 2);
      Object.assign(encoding.x.axis, x);
      encoding.y.title = y;
      for (const name of ["x", "y"]) {
        const values = [...rows, ...roofRows].map((each) => each[name]);
        encoding[name].scale.domain = [Math.min(...values) / 1.5, Math.max(...values) * 1.5]; // one op may have one intensity
        encoding[name].axis.values = logTicks(encoding[name].scale.domain);
      }
    }).then((drawn) => drawn?.addEventListener("click", (_, item) => item?.datum?.op && reveal(item.datum)));
  };
  plot("roofline", flops, roof, "count of flops", { title: "flops per byte", format: ",~r" }, "TFLOP/s");
  plot("bandwidth", bytes, level, "count of bytes", { title: "bytes that must move", format: "~s" }, "GB/s");
}
