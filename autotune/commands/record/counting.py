"""The part of a recording that runs in each process that calls ops."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.errors import AutotuneError, warn_once
from ...core.workload import Workload
from ...definition.op import Op
from ...manifest.keys import ROW_KEYS
from ...manifest.shortening import shortest_row
from ...runtime.dispatch import forget_plans
from ...runtime.gradients import graph_only_workloads
from ...runtime.misses import Counter
from ..script import models
from . import profiling
from .imports import imports_of
from .journal import MOST_FIXED_SIZES, Journal, RecordedWorkload
from .tensor_folder import tensors_folder
from .tensor_saving import with_tensors

_recorded: dict[Hashable, RecordedWorkload] = {}
_families: dict[Hashable, tuple[RecordedWorkload, set[Hashable]]] = {}  # each with the sizes that have a row
_journals: dict[str, Journal] = {}


def counter(folders: Sequence[str], op: Op, workload: Workload, kind: str) -> Counter:
    """It also counts the backward calls that the call would lead to in a compiled graph, and here does not."""
    own, unmade = _own_counter(folders, op, workload, kind), []
    if workload.requires_grad:
        with profiling.describing(), suppress(AutotuneError):  # such a backward pass can only be recorded as it runs
            unmade = graph_only_workloads(op, workload, workload.requires_grad)
    others = [_own_counter(folders, *call, kind) for call in unmade]

    def count(arguments: Sequence[Any]) -> AbstractContextManager[None]:
        for other in others:
            other(())
        return own(arguments)

    return count


def _own_counter(folders: Sequence[str], op: Op, workload: Workload, kind: str) -> Counter:
    # A row stands for a range of dynamic sizes, but it should have the size that is called most.
    identity = (op, workload.key, kind, torch.get_num_threads(), *workload.tensors.values(), *folders)
    if identity not in _recorded:
        with profiling.describing():
            _recorded[identity] = _describe_with_family(folders, op, workload, kind)
    if not (_recorded[identity].row or _recorded[identity].problem):  # a range of sizes has no tensors of its own
        return partial(_count, folders, _recorded[identity], {})
    describe = partial(_describe, op, kind=kind)
    savers = {each: partial(with_tensors, each, op, workload, describe) for each in folders if tensors_folder(each)}
    return partial(_count, folders, _recorded[identity], savers)


def _describe_with_family(folders: Sequence[str], op: Op, workload: Workload, kind: str) -> RecordedWorkload:
    """Finding a row is slow, so only the first few sizes get one. A size that is called much is among those."""
    if (varied := op.varied(workload)) is None:
        return _describe(op, workload, kind)
    key, sizes = varied.for_any_size().key, {_swept(op, name): size for name, size in varied.dynamic_sizes.items()}
    if (identity := (op, key, kind, torch.get_num_threads(), *folders)) not in _families:
        family = _describe(op, varied, kind)
        _families[identity] = replace(family, row={}, family=key, family_row=_with_names(op, varied, family.row)), set()
    family, with_rows = _families[identity]
    if family.problem:
        return _describe(op, workload, kind)
    if len(with_rows) < MOST_FIXED_SIZES:
        with_rows.add(tuple(sizes.values()))
    if tuple(sizes.values()) not in with_rows:
        return replace(family, sizes=sizes)
    return replace(_describe(op, workload, kind), sizes=sizes, family=key, family_row=family.family_row)


def _swept(op: Op, name: str) -> str:
    """A name in `sweep` that is a key of the row would set that too."""
    return f"{name}_size" if name in (*op.names, *ROW_KEYS) else name


def _with_names(op: Op, varied: Workload, row: dict[str, Any]) -> dict[str, Any]:
    """The row for a sweep of a range, which says that it varies."""
    shapes = {f"{name}_shape": spec.shape for name, spec in varied.symbolic().present.items()}
    named = {key: [each if isinstance(each, int) else _swept(op, each.name) for each in shapes[key]] for key in shapes}
    return {key: named.get(key, value) for key, value in row.items() if key != "varies"}


def _describe(op: Op, workload: Workload, kind: str) -> RecordedWorkload:
    recorded = partial(RecordedWorkload, op.name, workload.ranged().key, kind, torch.get_num_threads())
    try:
        row = shortest_row(op, workload)
        row = row if "devices" in op.names else {**row, "devices": [kind]}
        same_as = None if "also" in op.names or workload.varies else op.plainest(workload).ranged().key
        return recorded(row, imports_of(op), "calls" not in op.names, None, same_as, models.patched_by())
    except AutotuneError as error:
        return recorded({}, [], problem=str(error))


def _count(
    folders: Sequence[str], plain: RecordedWorkload, savers: Mapping[str, Callable[..., Any]], arguments: Sequence[Any]
) -> AbstractContextManager[None]:
    for folder in folders:
        recorded = (arguments and folder in savers and savers[folder](arguments)) or plain
        try:
            (_journals.get(folder) or _journals.setdefault(folder, Journal(folder))).count(recorded)
        except (FileNotFoundError, ValueError):  # the recording has ended, so kernels may serve again
            forget_plans()
        except OSError as error:  # a full disk must not stop the training
            warn_once(f"calls are missing from the recording: cannot write to {folder}: {error.strerror}")
    return profiling.marking(plain.op, plain.kind)


def close_journals() -> None:
    """The next call starts a new journal, which counts from zero."""
    while _journals:
        _journals.popitem()[1].close()


os.register_at_fork(after_in_child=close_journals)
