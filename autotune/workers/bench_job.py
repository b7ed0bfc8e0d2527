"""The job behind `autotune bench`: one workload's kernel beside its peers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..commands.bench.ceilings import measure_ceilings
from ..core.space import Config
from ..definition.calling import call_by_name
from ..definition.op import Op
from ..runtime import kernels, settings
from ..store.binaries import Binaries
from ..timing.summary import Summary
from ..timing.timer import Call
from .card import watching_cores
from .jobs import Reporter, forget_station, passes_every_case, station_for
from .station import interleave
from .task import Task


def bench(report: Reporter, task: Task, configs: list[Config], baselines: Sequence[str], with_ceilings: bool) -> None:
    """`configs` are the one that serves the workload and, if it is to be timed too, the default."""
    op = task.load_op()
    for index, config in enumerate(configs):
        report.step([index], task.build_timeout)
        kernels.obtain(task.request(op, config), Binaries(task.cache_dir))
    with station_for(report, task) as station, settings.configure(task.cache_dir, "nearest", allow_torch=False):
        if not passes_every_case(report, station, configs[:1]):
            return
        # Through the public function, so that dispatch is part of what is measured.
        calls: dict[str, Call] = {"ours": _positional(op, op.function)}
        samplers = {"ours": station.stopwatch.sampler(calls["ours"])}
        for default in configs[1:]:
            with report.blaming(station, 1, default):
                station.check(default, station.cases[0])  # it serves no call, so only the timed inputs matter
                samplers["default"] = station.sampler(default)
            if "default" not in samplers:
                return
        report.preparing()
        for name in baselines:
            with report.tolerating(f"the {name} baseline of {op.name} cannot be timed"):
                call = _on_own_inputs(op, _compiled(op) if name == "compile" else _eager(op), station.stopwatch.sets)
                call(*station.stopwatch.sets[0])  # compiles it
                samplers[name], calls[name] = station.baseline_sampler(call), call
        with watching_cores(task.device, partial(report.send, "warning")):
            samples = interleave(samplers, lambda name: report.running(1) if name == "default" else report.preparing())
        report.preparing()
        host = {
            name: round(station.stopwatch.host_time(call), 2)
            for name, call in calls.items()
            if task.device.kind == "cuda"
        }
        report.send("bench", ({name: Summary.of(values) for name, values in samples.items()}, host))
        forget_station(task)
        if with_ceilings:  # last, since a matrix product heats the device
            with report.tolerating(f"the ceilings of {task.device.model} cannot be measured"):
                report.send("ceilings", measure_ceilings(task.device))


def _positional(op: Op, function: Call) -> Call:
    if any(argument.keyword_only for argument in op.arguments):
        return lambda *arguments: function(**dict(zip(op.names, arguments, strict=True)))
    return function


def _eager(op: Op) -> Call:
    return _positional(op, op.baseline or op.reference)


def _compiled(op: Op) -> Call:
    """At its best: one graph, static shapes, and nothing left of the previous row, which would turn it dynamic."""
    torch.compiler.reset()
    return torch.compile(_eager(op), dynamic=False, fullgraph=True)


def _on_own_inputs(op: Op, call: Call, sets: Sequence[Sequence[Any]]) -> Call:
    """PyTorch is not charged for converting an argument that it would have kept in its own form."""
    if op.baseline_inputs is None:
        return call
    first, converted = op.names.index(op.tensor_names[0]), {}
    for arguments in sets:
        values = dict(zip(op.names, arguments, strict=True))
        converted[id(arguments[first])] = tuple({**values, **call_by_name(op.baseline_inputs, values)}.values())
    return lambda *arguments: call(*converted[id(arguments[first])])
