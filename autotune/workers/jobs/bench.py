"""The job behind `autotune bench`: one workload's kernel beside its peers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch

from ...definition import registry
from ...definition.calling import call_by_name
from ...definition.op import Op
from ...runtime import settings
from ...runtime.entry import make_entry
from ...timing.ceilings import measure_ceilings
from ...timing.timer import Call, Sampler
from ..events import CeilingsMeasured, Timed
from ..reporter import Reporter
from ..sending import SentTask
from ..task import Candidate
from .measure import Trials, forget, holding_device


def bench(
    report: Reporter,
    sent: SentTask,
    candidates: Sequence[Candidate],
    baselines: Sequence[str],
    with_ceilings: bool,
    temporary: str,
) -> None:
    """`candidates` are the one that serves the workload and, if it is to be timed too, the default."""
    tempfile.tempdir = os.environ["TMPDIR"] = temporary  # torch.compile's caches should outlive this run
    with holding_device(report, sent, candidates, logs=False) as trials:
        trials.check_every_case([0])
        if trials.failed:
            return
        # Through the public function, so that dispatch is part of what is measured.
        evaluator, op = trials.evaluator, trials.task.op
        function: Any = op.function if registry.is_built_in(op) else make_entry(op)
        kernels_only = settings.configure(trials.task.cache_dir, "nearest", allow_torch=False)
        with kernels_only, function.dispatcher.serving(evaluator.workload, evaluator.launch(candidates[0])):
            _compare(trials, _positional(op, function), baselines)
        forget(sent)
        if with_ceilings and not trials.failed:  # last, since a matrix product heats the device
            with report.tolerating(f"the ceilings of {sent.device.model} cannot be measured"):
                report.send(CeilingsMeasured(measure_ceilings(sent.device)))


def _compare(trials: Trials, ours: Call, baselines: Sequence[str]) -> None:
    report, evaluator, op, stopwatch = trials.report, trials.evaluator, trials.task.op, trials.evaluator.stopwatch
    calls = {"ours": ours}
    samplers: dict[int | str, Sampler] = {"ours": stopwatch.sampler(ours)}
    for default in trials.candidates[1:]:
        with trials.blaming(1):
            evaluator.check(default, evaluator.cases[0])  # it serves no call, so only the timed inputs matter
            samplers[1] = evaluator.sampler(default)
    if trials.failed:
        return
    report.preparing()
    for name in baselines:
        with report.tolerating(f"the {name} baseline of {op.name} cannot be timed"):
            call = _on_own_inputs(op, _compiled(op) if name == "compile" else _eager(op), stopwatch.sets)
            stopwatch.run(call)  # compiles it
            samplers[name], calls[name] = evaluator.baseline_sampler(call), call
    times = trials.time_in_turns(samplers)
    report.preparing()
    on_card = evaluator.device.kind == "cuda"
    host_us = {name: round(stopwatch.host_time(call), 2) for name, call in calls.items() if on_card}
    kernels = [times[key] for key in ("ours", 1) if key in times]
    report.send(Timed(kernels, [], {name: times[name] for name in baselines if name in times}, host_us))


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
