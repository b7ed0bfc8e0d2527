"""Everything that one row of a file stands for: its sweep, dtypes, devices and directions, crossed."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..checking.given import GivenTensors
from ..core.device import KINDS
from ..core.errors import ArgumentError, ManifestError
from ..core.space import Config
from ..core.workload import Workload
from ..core.yamlvalues import Mistakes, Section
from ..definition.op import Op
from ..runtime.gradients import backward_workloads, graph_only_workloads
from . import ids, sweeps
from .rows import Call, Row, read_row, rejected
from .sources import LARGE_RUN
from .tensor_files import TensorFile

_MOST_FAILURES = 5  # of one sweep: the rest would say the same
_SAMPLE_STRIDE = 53  # a prime, so that it does not keep step with a sweep


@dataclass(frozen=True)
class Entry:
    """A workload, and what its manifest says about tuning it."""

    op: Op
    id: str
    workload: Workload
    overrides: dict[str, list[Any]] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    devices: tuple[str, ...] = KINDS
    inputs: str | None = None
    calls: int = 1
    tuning: dict[str, Any] = field(default_factory=dict)  # the options in which its manifest differs from the run
    shared: tuple[Config, ...] = ()  # an equal workload's winners, once it has any: they take the place of a search
    tensors: GivenTensors | None = None  # the values to tune on, if they are not to be generated
    alias: str = ""  # another id that `-k` finds it by


class Rehearsals(Counter[Op]):
    """Runs references on meta tensors to find the rows that they reject. That is slow, so a large run is sampled."""

    def check(self, op: Op, workload: Workload) -> None:
        self[op] += 1
        if isinstance(op.outputs, Mapping) or self[op] <= LARGE_RUN or self[op] % _SAMPLE_STRIDE == 0:
            op.output_specs(workload)


def read_entries(op: Op, section: Section, mistakes: Mistakes, rehearsals: Rehearsals) -> list[Entry]:
    entries: list[Entry] = []
    failures = 0
    with mistakes.collecting(section, None):
        ranges = sweeps.ranges_in(section)
        for single, swept in sweeps.expand(section, op.names):
            try:
                entries += _entries(op, single, swept, ranges, rehearsals)
            except ManifestError as error:
                mistakes.add(error)
                if (failures := failures + 1) == _MOST_FAILURES:
                    break
    return entries


def _entries(op: Op, section: Section, swept: dict[str, Any], ranges: int, rehearsals: Rehearsals) -> Iterator[Entry]:
    row = read_row(op, section)
    settings = row.settings
    names_device = len(settings.devices) > 1 or bool(swept.keys() & {"devices", "device"})
    varies = ranges > 0 and not settings.tensors if settings.varies is None else settings.varies
    calls = -(-settings.calls // max(ranges, 1))  # the ranges share them
    for call in row.calls:
        if settings.varies and not (op.dynamic or op.varied(call.workload)):
            raise section.error("varies", f"{op.name} has no size that can vary in this workload; remove varies")
        try:
            rehearsals.check(op, call.workload)
        except (ValueError, RuntimeError, TypeError) as error:
            raise rejected(section, error) from None
        name = ids.id_of(op, row, call, swept)
        passes = [] if settings.direction == "backward" else [(op, name, call.workload)]
        if settings.direction != "forward":
            passes += _backward(op, section, row, call, name)
        for called, name, workload in passes:
            inputs = settings.inputs if called is op or settings.inputs in called.inputs else None
            tuned = (called.varied(workload) if varies else None) or workload
            for kind in settings.devices or [""]:
                unique = f"{name}-{kind}" if kind and names_device else name
                devices = (kind,) if kind else KINDS
                entry = Entry(called, unique, tuned, {}, settings.tags, devices, inputs, calls)
                if settings.tensors and workload is call.workload:
                    path = (section.path.parent / os.path.expanduser(settings.tensors)).absolute()
                    place = f"{section.where('tensors')}: {op.name} {unique}"
                    entry = replace(entry, tensors=TensorFile(path, workload, place))
                yield entry


def _backward(op: Op, section: Section, row: Row, call: Call, name: str) -> list[tuple[Op, str, Workload]]:
    named = row.settings.requires_grad
    needs = None if named is None else [_argument_called(each, row, call) for each in named]
    try:
        calls = backward_workloads(op, call.workload, needs) + graph_only_workloads(op, call.workload, needs)
    except ArgumentError as error:
        cause = " ".join(str(error).split())
        raise section.error("requires_grad" if "requires_grad" in cause else "direction", cause) from None
    if not calls and row.settings.direction == "backward":
        raise section.error("direction", f"the backward of {op.name} calls no tuned op; use `direction: forward`")
    return [
        (called, ids.backward_id(name, op, calls, index, needs or ()), workload)
        for index, (called, workload) in enumerate(calls)
    ]


def _argument_called(name: str, row: Row, call: Call) -> str:
    """A row may call a tensor by another name, which the op's `rows` callback has changed."""
    shape = row.given.get(f"{name}_shape")
    if name in call.workload.tensors or shape is None:
        return name
    return next((each for each in call.workload.tensors if call.completed.get(f"{each}_shape") is shape), name)
