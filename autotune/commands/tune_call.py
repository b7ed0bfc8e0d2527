"""`my_op.tune(*args)`: tunes one call on its own tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ..checking.given import Snapshot
from ..core.device import Device, describe
from ..core.errors import ArgumentError, UnsupportedError, suggest
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op
from ..manifest.options import TuningOptions
from ..runtime import calls, settings
from ..runtime.fallback import obstacle_in
from ..tuning.results import CallResult
from .tune import entry_of, tune_entry

_OPTIONS = (*TuningOptions.model_fields, "progress")


def tune_call(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallResult:
    """The op's own arguments come first, and none begins with an underscore. So `_trials` is always the option."""
    own = {name: value for name, value in kwargs.items() if name in op.signature.parameters}
    options = {name.removeprefix("_"): value for name, value in kwargs.items() if name not in own}
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        hint = suggest(unknown[0], [*op.signature.parameters, *_OPTIONS])
        raise ArgumentError(f"{op.name}.tune has no argument {unknown[0]!r}; {hint}")
    progress = bool(options.pop("progress", True))
    tuning, (op, arguments) = TuningOptions.merged(options), calls.routed(op, args, own)

    def tune_cast(*arguments: Any) -> CallResult:
        values = dict(zip(op.names, arguments, strict=True))
        return tune_on(op, _workload(op, values), values, tuning, progress)

    return calls.as_cast(op, tune_cast, arguments)


def tune_on(
    op: Op,
    workload: Workload,
    tensors: Mapping[str, Any],
    options: TuningOptions | None = None,
    progress: bool = True,
    cache_dir: Path | None = None,
) -> CallResult:
    """Tunes on copies of `tensors`, which has a value for each of the workload's, by name. They get its layouts.

    Raises `UnsupportedError` if there is nothing to tune, and `BuildError` if no config passes.
    """
    for name, spec in workload.present.items():
        _require_like(op, name, tensors.get(name), spec)
    device = _device_of(op, {name: tensors[name] for name in workload.present})
    if device.kind == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(f"{op.name} cannot be tuned on its tensors while a CUDA graph is captured")
    with closing(Snapshot(workload, tensors)) as snapshot:
        if device.kind == "cuda":
            torch.cuda.empty_cache()  # the worker needs room for its copies
        entry = entry_of(op, workload, snapshot)
        return tune_entry(entry, device, cache_dir or settings.current().cache_dir, options, progress)


def _workload(op: Op, values: Mapping[str, Any]) -> Workload:
    tensors = {name: value for name in op.tensor_names if isinstance(value := values[name], torch.Tensor)}
    for name, tensor in tensors.items():
        _require_readable(op, name, tensor)
    return op.workload({**values, **{name: TensorSpec.of(each, each.data_ptr()) for name, each in tensors.items()}})


def _require_readable(op: Op, name: str, tensor: torch.Tensor) -> None:
    if obstacle := "nested tensors" if tensor.is_nested else "meta tensors" if tensor.is_meta else obstacle_in(tensor):
        raise UnsupportedError(f"{op.name} cannot be tuned on this {name}: no template covers {obstacle}")


def _require_like(op: Op, name: str, tensor: Any, spec: TensorSpec) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{op.name}: {name} must be a tensor, not {type(tensor).__name__}")
    _require_readable(op, name, tensor)
    if (found := TensorSpec(tensor.shape, tensor.dtype)) != spec.packed():  # type: ignore[arg-type]
        raise ArgumentError(
            f"{op.name}: {name} must be {spec.dtype}{list(spec.shape)}, not {found.dtype}{list(found.shape)}"
        )


def _device_of(op: Op, tensors: Mapping[str, torch.Tensor]) -> Device:
    if len(devices := {tensor.device for tensor in tensors.values()}) != 1:
        places = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise ArgumentError(f"{op.name} needs its tensors on one device, but {places or 'it was given none'}")
    return describe(devices.pop())
