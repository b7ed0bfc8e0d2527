"""What `conv2d_batch_norm` and its kin accept, what they produce, and what a manifest row may leave out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune import ArgumentError, TensorSpec, Workload

from ...batch_norm import arguments as norm_arguments
from .. import arguments as convolution_arguments
from ..geometry import Size, out_size
from ..problem import problem_of
from .problem import NORM_TENSORS, convolution_of

Spec = TensorSpec | None
Row = dict[str, Any]


def check(workload: Workload, stride: Size, padding: Size, dilation: Size, groups: int, eps: float) -> None:
    convolution_arguments.check(convolution_of(workload), stride, padding, dilation, groups)
    input, weight = workload["input"], workload["weight"]
    size = out_size(input.shape, weight.shape, stride, padding, dilation)
    convolved = TensorSpec((input.shape[0], weight.shape[0], *size), input.dtype)
    mean, variance, training = workload["running_mean"], workload["running_var"], workload["training"]
    residual, activation = workload.tensors.get("residual"), workload.statics.get("activation", "silu")
    try:
        norm_arguments.check_channels(convolved, **{name: workload[name] for name in NORM_TENSORS})
        norm_arguments.check_forward(convolved, mean, variance, None, None, training, eps, residual, activation)
    except ArgumentError as error:
        raise ArgumentError(f"{workload.op}: for the batch norm of the convolution's result, {error}") from None


def canonical(workload: Workload, stride: Size, padding: Size, dilation: Size, channels_last: bool | None) -> Row:
    if channels_last is None:  # as `reference.is_channels_last`
        operands = workload["input"], workload["weight"]
        channels_last = any(each.strides and each.strides == each.channels_last().strides for each in operands)
    return convolution_arguments.canonical(workload, stride, padding, dilation, channels_last)


def _result(workload: Workload) -> TensorSpec:
    return problem_of(workload).out


def _statistic(workload: Workload, training: bool) -> Spec:
    return norm_arguments.statistic(_result(workload), training)


OUTPUTS: dict[str, Callable[..., Spec]] = {
    "out": _result,
    "convolved": lambda workload, training: _result(workload) if training else None,
    "mean": _statistic,
    "rstd": _statistic,
}


def affine(workload: Workload) -> TensorSpec:
    return norm_arguments.affine(_result(workload))


def rows(row: Row) -> list[Row]:
    """As for a batch norm: its four tensors are there and float32, and both modes are meant, unless the row says."""
    row = {"conv_tf32": True, **row}
    input, weight = (tuple(row.get(key) or []) for key in ("input_shape", "weight_shape"))
    has_residual = row.pop("residual") if isinstance(row.get("residual"), bool) else False
    if len(input) != 4 or len(weight) != 4:  # the op says what is wrong
        return [row]
    implied: Row = {}
    for name in NORM_TENSORS:
        implied |= {f"{name}_shape": weight[:1], f"{name}_dtype": "float32"}
    if has_residual:
        size = out_size(input, weight, row.get("stride", 1), row.get("padding", 0), row.get("dilation", 1))
        implied["residual_shape"] = (input[0], weight[0], *size)
    return [implied | {"training": mode} | row for mode in ([row["training"]] if "training" in row else [True, False])]


vars(rows)["other_keys"] = ("residual",)
