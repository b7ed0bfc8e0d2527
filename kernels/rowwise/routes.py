"""Calls that are served as other calls.

Where autocast gives PyTorch's function a float32 result, a route asks the op for one. Its kernel then reads 16-bit
values, and no float32 copy of them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .reference import default_eps, reduction_of

Route = tuple[Callable[..., Any], dict[str, Any]] | None
_HALVES = (torch.float16, torch.bfloat16)

WIDENS_RMS_NORM = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
"""Whether autocast on CUDA runs `F.rms_norm` in float32. It depends on PyTorch's version."""


def is_widened(input: Any, on_cpu: bool = False) -> bool:
    """Whether it is a 16-bit tensor under autocast. On a CPU, autocast widens only a loss."""
    if getattr(input, "dtype", None) not in _HALVES:
        return False
    return (
        torch.is_autocast_enabled("cuda")
        if input.is_cuda
        else on_cpu and input.is_cpu and torch.is_autocast_enabled("cpu")
    )


def kept_apart(input: Tensor, *parameters: Any) -> Tensor:
    """For a widened norm. PyTorch's saves its float32 copy for the backward pass, so the input may be overwritten."""
    is_saved = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (input, *parameters))
    return input.clone() if is_saved else input


def rms_changes(input: Any, residual: Any, eps: float | None, out_dtype: torch.dtype | None) -> dict[str, Any]:
    """`residual` is the input again if there is none."""
    changes: dict[str, Any] = {}
    if eps is None:
        is_double = torch.float64 in (getattr(input, "dtype", None), getattr(residual, "dtype", None))
        changes["eps"] = default_eps(torch.float64 if is_double else torch.float32)
    if WIDENS_RMS_NORM and out_dtype is None and is_widened(input) and is_widened(residual):
        changes["out_dtype"] = torch.float32
    return changes


def of_loss(op: Callable[..., Tensor], arguments: dict[str, Any]) -> Route:
    input = arguments["input"]
    if arguments["out_dtype"] is None and is_widened(input, on_cpu=True):
        return op, arguments | {"out_dtype": torch.float32}
    if not isinstance(input, Tensor) or input.numel():
        return None
    is_mean = reduction_of(arguments["size_average"], arguments["reduce"], arguments["reduction"]) == "mean"
    summed = arguments | {"size_average": None, "reduce": None, "reduction": "sum"}
    return (partial(_mean_of_nothing, op), summed) if is_mean else None


def _mean_of_nothing(op: Callable[..., Tensor], **arguments: Any) -> Tensor:
    return op(**arguments) + torch.nan
