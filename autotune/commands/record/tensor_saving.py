"""Saves the tensors of each workload's first call, in the process that makes it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...core import torch_private
from ...core.errors import warn_once
from ...core.workload import Workload
from ...definition.op import Op
from ...manifest.keys import own_keys
from ...manifest.tensor_files import write_tensors
from .journal import RecordedWorkload
from .tensor_folder import as_named, tensors_folder

_first_calls: dict[Hashable, RecordedWorkload | None] = {}


def with_tensors(
    recording: str,
    op: Op,
    workload: Workload,
    describe: Callable[[Workload], RecordedWorkload],
    arguments: Sequence[Any],
) -> RecordedWorkload | None:
    """The row of the call whose tensors are kept, which stands for its whole range of dynamic sizes; or None."""
    values = dict(zip(op.names, arguments, strict=True))
    device = values[next(iter(workload.present))].device
    if (key := (recording, op, workload.ranged().key, device.type, torch.get_num_threads())) not in _first_calls:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # they have no values yet
            return None
        _first_calls[key] = _saved(recording, op, workload, describe, values)
    return _first_calls[key]


def _saved(
    recording: str, op: Op, workload: Workload, describe: Callable[[Workload], RecordedWorkload], values: dict[str, Any]
) -> RecordedWorkload | None:
    if (folder := tensors_folder(recording)) is None:
        return None
    scalars = {each.name: each.normalise(values[each.name]) for each in op.arguments if each.kind == "scalar"}
    if (recorded := describe(replace(workload, scalars=scalars))).problem:
        return None
    if "tensors" not in own_keys(op):
        warn_once(f"the tensors of {op.name} are not kept: its argument `tensors` takes the key that would name them")
        return None
    file = folder / f"{op.name}-{uuid.uuid4().hex[:8]}.safetensors"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
            write_tensors(file, workload, values)
    except Exception as error:  # a full disk, or a dtype that the format lacks, must not stop the training
        warn_once(f"the tensors of {op.name} are not kept: {type(error).__name__}: {error}")
        return None
    # An equal workload has other values, so this one gets a row and a search of its own.
    return replace(recorded, row={**recorded.row, "tensors": as_named(file)}, same_as=None)
