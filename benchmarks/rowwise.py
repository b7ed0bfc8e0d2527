"""Times the row-wise ops forward, and forward and backward together, beside eager PyTorch and torch.compile.

`autotune bench` times a backward op alone, where a peer lacks what its own forward pass would have saved. Here each
contender goes through autograd. Ours runs with `allow_torch=False`, on whatever serves: a winner, or an untuned config.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from retiming import evaluator_of

import autotune
from autotune.core.device import Device, choose
from autotune.manifest.loading import Entry, load
from autotune.runtime.selection import backward_calls
from autotune.timing.ceilings import measure_ceilings
from autotune.timing.sampling import interleave
from autotune.timing.summary import Summary

PEERS = ("eager", "compile")


def forward(function: Callable[..., torch.Tensor], names: list[str], *arguments: Any) -> torch.Tensor:
    return function(**dict(zip(names, arguments, strict=True)))


def together(call: Callable[..., torch.Tensor], gradient: torch.Tensor, *arguments: Any) -> Any:
    is_leaf = [torch.is_tensor(each) and each.is_floating_point() for each in arguments]
    given = [each.detach().requires_grad_() if leaf else each for each, leaf in zip(arguments, is_leaf, strict=True)]
    with torch.enable_grad():
        return torch.autograd.grad(call(*given), [x for x, leaf in zip(given, is_leaf, strict=True) if leaf], gradient)


def measure(entry: Entry, device: Device, bytes_per_us: float) -> dict[str, Any]:
    op, workload, eager = entry.op, entry.workload, entry.op.baseline or entry.op.reference
    torch.compiler.reset()
    compiled = torch.compile(eager, dynamic=False, fullgraph=True)
    with evaluator_of(entry, device) as evaluator:
        stopwatch, samplers = evaluator.stopwatch, {}
        gradient = torch.randn_like(stopwatch.run(partial(forward, eager, op.names)))
        for name, function in {"ours": op.function, "eager": eager, "compile": compiled}.items():
            call = partial(forward, function, op.names)
            samplers["forward", name] = stopwatch.sampler(call)
            samplers["together", name] = stopwatch.sampler(partial(together, call, gradient))
        times = {key: Summary.of(samples).time_us for key, samples in interleave(samplers, lambda key: None).items()}
        source = stopwatch.run(partial(forward, partial(autotune.explain, op.function), op.names)).source
    needs = frozenset(name for name, spec in workload.present.items() if spec.torch_dtype.is_floating_point)
    calls = [(op, workload), *backward_calls(op, replace(workload, requires_grad=needs))]
    floors = [each.traffic(own)[0] / bytes_per_us for each, own in calls]
    return {"op": op.name, "id": entry.id, "source": source} | {
        part: {name: round(times[part, name], 2) for name in ("ours", *PEERS)} | {"floor": round(floor, 2)}
        for part, floor in {"forward": floors[0], "together": sum(floors)}.items()
    }


def summary(times: list[dict[str, float]]) -> dict[str, float]:
    gains = [min(each[peer] for peer in PEERS) / each["ours"] for each in times]
    over_floor = statistics.geometric_mean(each["ours"] / each["floor"] for each in times)
    figures = {"over_floor": over_floor, "speedup": statistics.geometric_mean(gains), "lowest": min(gains)}
    return {name: round(figure, 3) for name, figure in figures.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="+", help="each gets a summary of its rows with the tag `speed`")
    flags, device = parser.parse_args(), choose(None)
    autotune.configure(allow_torch=False)
    bytes_per_us = 1e3 * measure_ceilings(device).gbps
    for manifest in flags.manifests:
        rows = []
        for entry in load(manifest, device).select([], ["speed"], None):
            if entry.op.backward and device.kind in entry.devices:
                print(json.dumps(row := measure(entry, device, bytes_per_us)), flush=True)
                rows.append(row)
        print(json.dumps({part: summary([row[part] for row in rows]) for part in ("forward", "together")}), flush=True)
