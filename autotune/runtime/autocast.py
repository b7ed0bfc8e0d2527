"""Gives an op the behaviour under `torch.autocast` that PyTorch's own ops have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import torch_private
from ..definition.op import Op, as_results

Casts = Callable[..., list[Any] | None]
"""Takes an op's arguments in order and gives them cast, or None if they no longer suit the plan."""

_inferred: dict[Any, torch.dtype | None] = {}


def call_with_casts(op: Op, function: Callable[..., Any], *arguments: Any) -> Any:
    """Cast the arguments, and call `function` with autocast off, so that a PyTorch fallback gives the same dtypes."""
    kind = _kind(arguments)
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind) and (dtype := _dtype(op, kind, arguments)):
        arguments = tuple(
            _cast(value, dtype) if _eligible(value) and name not in op.mutates and name not in op.uncast else value
            for name, value in zip(op.names, arguments, strict=True)
        )
    with torch_private.without_autocast():
        return function(*arguments)


def repeat_casts(arguments: Sequence[Any], cast: Sequence[Any]) -> Casts:
    """Makes the casts that turned `arguments` into `cast`, for later calls that have the same key."""
    pairs = enumerate(zip(arguments, cast, strict=True))
    changed = [(index, after.dtype, _layout(after)) for index, (before, after) in pairs if after is not before]

    def casts(*arguments: Any) -> list[Any] | None:
        values = list(arguments)
        for index, dtype, layout in changed:
            values[index] = _cast(values[index], dtype)
            if _layout(values[index]) != layout:  # under torch.func, or autocast's copy of a parameter is stale
                return None
        return values

    return casts


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.stride(), torch_private.is_func_wrapped(tensor)


def casts_itself(op: Op, arguments: Sequence[Any]) -> bool:
    """Whether autocast lowers the reference's only result, as it does a matrix product's."""
    kind = _kind(arguments)
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind) or len(op.output_names) != 1:
        return False
    return _inferred_dtype(op, kind, arguments) == torch.get_autocast_dtype(kind)


def _kind(arguments: Sequence[Any]) -> str | None:
    return next((each.device.type for each in arguments if isinstance(each, torch.Tensor)), None)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Autocast keeps a parameter's cast until its block ends. On CUDA, an idle einsum returns that copy."""
    is_kept = type(tensor) is torch.nn.Parameter and tensor.is_cuda and tensor.dtype == torch.float32 != dtype
    return (torch.einsum("...->...", tensor) if is_kept else tensor).to(dtype)


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _dtype(op: Op, kind: str, arguments: Sequence[Any]) -> torch.dtype | None:
    if op.autocast == "reference":
        return _inferred_dtype(op, kind, arguments)
    return torch.get_autocast_dtype(kind) if op.autocast == "lower" else torch.float32


def _inferred_dtype(op: Op, kind: str, arguments: Sequence[Any]) -> torch.dtype | None:
    lower = torch.get_autocast_dtype(kind)
    facts = [getattr(value, "dtype", value if isinstance(value, bool | str | None) else 0) for value in arguments]
    if (key := (op, kind, lower, *facts)) not in _inferred:
        _inferred[key] = _infer(op, kind, arguments)
    return _inferred[key]


def _infer(op: Op, kind: str, arguments: Sequence[Any]) -> torch.dtype | None:
    """The dtype that autocast gives the reference's first float result, if it has another one without autocast."""

    def plain(value: Any) -> Any:
        return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value

    layouts = [
        ([plain(size) for size in value.shape], value.dtype, _eligible(value))
        if isinstance(value, torch.Tensor)
        else None
        for value in arguments
    ]

    def result_dtype(enabled: bool, floats: torch.dtype | None) -> torch.dtype | None:
        with (
            torch_private.without_function_modes(),
            torch_private.without_dispatch_modes(),
            torch_private.FakeTensorMode(),
            torch.autocast(kind, torch.get_autocast_dtype(kind), enabled),
        ):
            values = [
                torch.zeros(layout[0], dtype=(layout[2] and floats) or layout[1], device=kind)
                if layout
                else plain(value)
                for layout, value in zip(layouts, arguments, strict=True)
            ]
            try:
                results = as_results(op.reference(**dict(zip(op.names, values, strict=True))))
            except Exception:  # it refuses these dtypes, or needs real values
                return None
            return next((each.dtype for each in results if each is not None and each.is_floating_point()), None)

    # With all floats in float32, an op that is lowered shows; as they are, one that is raised.
    for floats in (torch.float32, None):
        if (cast := result_dtype(True, floats)) != result_dtype(False, floats):
            return cast
    return None
