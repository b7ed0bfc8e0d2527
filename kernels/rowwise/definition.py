"""The norms, softmax and cross entropy. All of them reduce each row, and then write it.

An op's body is its reference: the plain PyTorch that every kernel is checked against. The rest lies here:

    row.py                          the row reduction that the kernels are written in. Start here
    norms.py, softmaxes.py, loss.py the kernels, which serve both devices; c_math.py has their C functions
    cuda/, cpu/                     each device's row reduction, and its strategies
    problem.py                      a workload's sizes and outputs
    arguments.py, routes.py         validation and manifest rows; autocast
    reference.py, checking.py       PyTorch's side: references and baselines, and the inputs of the check
    backward.py, backward_ops.py    how autograd calls the backward ops, and those ops
    layers.py, op_classes.py        the nn layers, and TileOPs' names
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import Device, Workload

from . import backward, checking, reference, routes
from .backward_ops import rowwise_op
from .problem import Problem, implied_dim
from .routes import Route, is_widened

Dtype = torch.dtype | None


def _loses_to_compiler(workload: Workload, device: Device, tuned: bool) -> bool:
    """The compiler fuses a cast, a mask or a residual add into its own reduction, and so saves a pass."""
    if workload.op.startswith("add_"):
        return not tuned
    is_half_loss = workload.op == "cross_entropy" and workload["input"].itemsize == 2
    return not (is_half_loss and (tuned or (device.kind == "cuda" and Problem.of(workload).width >= 4096)))


_forward_op = partial(rowwise_op, pure_backward=True, torch_if_compiled=_loses_to_compiler)
_norm_op = partial(_forward_op, scalars=["eps"], inputs=checking.NORM_INPUTS)


def _layer_norm_route(input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float, out_dtype: Dtype) -> Route:
    if out_dtype is not None or not is_widened(input):
        return None
    shared = {"normalized_shape": normalized_shape, "weight": weight, "bias": bias, "eps": eps}
    return layer_norm, {"input": routes.kept_apart(input, weight, bias), **shared, "out_dtype": torch.float32}


@_norm_op(
    "out",
    "mean",
    "rstd",
    hidden=["mean", "rstd"],
    aliases=["LayerNormFwdOp"],
    route=_layer_norm_route,
    baseline=reference.layer_norm,
    backward=backward.of_layer_norm,
)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`torch.nn.functional.layer_norm`. The result has `out_dtype`, if that is given."""
    return reference.norm(input, normalized_shape, weight, bias, eps, out_dtype, centred=True)


def _add_layer_norm_route(
    input: Any, residual: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float, out_dtype: Dtype
) -> Route:
    if out_dtype is not None or not (is_widened(input) and is_widened(residual)):
        return None
    shared = {"normalized_shape": normalized_shape, "weight": weight, "bias": bias, "eps": eps}
    return add_layer_norm, {"input": input, "residual": residual, **shared, "out_dtype": torch.float32}


@_norm_op(
    "out",
    "sum",
    "mean",
    "rstd",
    hidden=["mean", "rstd"],
    aliases=["FusedAddLayerNormFwdOp"],
    route=_add_layer_norm_route,
    baseline=reference.add_layer_norm,
    backward=backward.of_add_layer_norm,
)
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`layer_norm(input + residual, ...)` and `input + residual`, in one kernel. The two have one shape."""
    total = input + residual
    out, mean, rstd = reference.norm(total, normalized_shape, weight, bias, eps, out_dtype, centred=True)
    return out, total, mean, rstd


def _rms_norm_route(
    input: Any,
    normalized_shape: Any,
    weight: Any,
    eps: float | None,
    out_dtype: Dtype,
    weight_offset: float,
    round_first: bool,
) -> Route:
    if not (changes := routes.rms_changes(input, input, eps, out_dtype)):
        return None
    input = routes.kept_apart(input, weight) if "out_dtype" in changes else input
    shared = {"normalized_shape": normalized_shape, "weight": weight, "eps": eps, "out_dtype": out_dtype}
    return rms_norm, {"input": input, **shared, "weight_offset": weight_offset, "round_first": round_first, **changes}


@_norm_op(
    "out",
    "rstd",
    hidden=["rstd"],
    aliases=["RMSNormFwdOp"],
    route=_rms_norm_route,
    baseline=reference.rms_norm,
    backward=backward.of_rms_norm,
)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Any:
    """`torch.nn.functional.rms_norm`. The result has `out_dtype`, if that is given.

    Rows are multiplied by `weight + weight_offset`. Before that, `round_first` rounds them to the input's dtype.
    """
    out, _, rstd = reference.norm(
        input, normalized_shape, weight, None, eps, out_dtype, False, weight_offset, round_first
    )
    return out, rstd


def _add_rms_norm_route(
    input: Any,
    residual: Any,
    normalized_shape: Any,
    weight: Any,
    eps: float | None,
    out_dtype: Dtype,
    weight_offset: float,
    round_first: bool,
) -> Route:
    if not (changes := routes.rms_changes(input, residual, eps, out_dtype)):
        return None
    tensors = {"input": input, "residual": residual, "weight": weight}
    shared = {"normalized_shape": normalized_shape, "eps": eps, "out_dtype": out_dtype}
    return add_rms_norm, {**tensors, **shared, "weight_offset": weight_offset, "round_first": round_first, **changes}


@_norm_op(
    "out",
    "sum",
    "rstd",
    hidden=["rstd"],
    aliases=["FusedAddRMSNormFwdOp"],
    route=_add_rms_norm_route,
    baseline=reference.add_rms_norm,
    backward=backward.of_add_rms_norm,
)
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    round_first: bool = False,
) -> Any:
    """`rms_norm(input + residual, ...)` and `input + residual`, in one kernel. The two have one shape."""
    total = input + residual
    out, _, rstd = reference.norm(
        total, normalized_shape, weight, None, eps, out_dtype, False, weight_offset, round_first
    )
    return out, total, rstd


def _softmax_route(input: Any, dim: int | None, dtype: Dtype) -> Route:
    return (
        (softmax, {"input": input, "dim": dim, "dtype": torch.float32}) if dtype is None and is_widened(input) else None
    )


@_forward_op(
    "out", aliases=["SoftmaxFwdOp"], inputs=checking.SOFTMAX_INPUTS, route=_softmax_route, backward=backward.of_softmax
)
def softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.softmax`."""
    return torch.softmax(input, implied_dim(dim, input.ndim), dtype=dtype)


def _log_softmax_route(input: Any, dim: int | None, dtype: Dtype) -> Route:
    widens = dtype is None and is_widened(input)
    return (log_softmax, {"input": input, "dim": dim, "dtype": torch.float32}) if widens else None


@_forward_op(
    "out",
    aliases=["LogSoftmaxFwdOp"],
    inputs=checking.SOFTMAX_INPUTS,
    route=_log_softmax_route,
    backward=backward.of_log_softmax,
)
def log_softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.nn.functional.log_softmax`."""
    return torch.log_softmax(input, implied_dim(dim, input.ndim), dtype=dtype)


def _cross_entropy_route(
    input: Any,
    target: Any,
    weight: Any,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    label_smoothing: float,
    out_dtype: Dtype,
) -> Route:
    tensors = {"input": input, "target": target, "weight": weight}
    reducing = {"size_average": size_average, "reduce": reduce, "reduction": reduction}
    others = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "out_dtype": out_dtype}
    return routes.of_loss(cross_entropy, {**tensors, **reducing, **others})


@_forward_op(
    "out",
    "peak",
    "log_sum",
    "divisor",
    hidden=["peak", "log_sum", "divisor"],
    inputs=checking.LOSS_INPUTS,
    route=_cross_entropy_route,
    baseline=reference.cross_entropy,
    backward=backward.of_cross_entropy,
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`torch.nn.functional.cross_entropy`. The loss has `out_dtype`, if that is given: 16-bit logits need no copy."""
    wide, reduction = input.to(reference.wide_dtype(input)), reference.reduction_of(size_average, reduce, reduction)
    options = (None, ignore_index, None, reduction, label_smoothing, None)
    loss = reference.cross_entropy(wide, target, weight, *options).to(out_dtype or input.dtype)
    divisor = reference.divisor(input, target, weight, ignore_index) if reduction == "mean" else None
    return loss, *reference.log_sum_exp(wide), divisor
