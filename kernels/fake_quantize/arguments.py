"""Which arguments the ops accept, and what a manifest row may leave out. Nothing here reads a tensor's values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from autotune import ArgumentError, TensorSpec

from ..pieces.sizes import ceil_div
from .problem import mask_of

Row = dict[str, Any]
_RANGE = {"quant_min": 0, "quant_max": 255}


def _describe(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _check_floats(**tensors: TensorSpec) -> None:
    for name, spec in tensors.items():
        if not spec.torch_dtype.is_floating_point:
            raise ArgumentError(f"fake quantization needs a floating-point {name}, not {spec.dtype}")


def check_range(input: TensorSpec, quant_min: int, quant_max: int) -> None:
    _check_floats(input=input)
    if quant_min > quant_max:
        raise ArgumentError(f"quant_min should be at most quant_max, but they are {quant_min} and {quant_max}")


def check_per_tensor(
    input: TensorSpec, scale: TensorSpec, zero_point: TensorSpec, quant_min: int, quant_max: int
) -> None:
    check_range(input, quant_min, quant_max)
    _check_floats(scale=scale)
    for name, spec in (("scale", scale), ("zero_point", zero_point)):
        if spec.numel != 1:
            raise ArgumentError(f"{name} should have one element, but it is {_describe(spec)}")


def check_learnable(
    input: TensorSpec,
    scale: TensorSpec,
    zero_point: TensorSpec,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> None:
    check_range(input, quant_min, quant_max)
    _check_floats(scale=scale)
    if axis is not None and not 0 <= axis < input.ndim:
        raise ArgumentError(f"axis must be at least 0 and below the input's {input.ndim} dimensions, not {axis}")
    shape, reason = ((1,), "") if axis is None else ((input.shape[axis],), f", for axis {axis} of {list(input.shape)}")
    for name, spec in (("scale", scale), ("zero_point", zero_point)):
        if spec.shape != shape:
            raise ArgumentError(f"{name} should have the shape {list(shape)}{reason}, but it is {_describe(spec)}")
    if axis is not None and scale.dtype not in ("float32", "bfloat16"):
        raise ArgumentError(f"a scale for each channel must be float32 or bfloat16, not {scale.dtype}")


def check_per_channel(
    input: TensorSpec, scale: TensorSpec, zero_point: TensorSpec, axis: int, quant_min: int, quant_max: int
) -> None:
    check_learnable(input, scale, zero_point, quant_min, quant_max, axis)
    if zero_point.dtype not in ("int32", "float32", "float16"):
        raise ArgumentError(f"zero_point must be int32, float32 or float16, not {zero_point.dtype}")


def check_masked_backward(grad_out: TensorSpec, mask: TensorSpec, order: Sequence[int] | None) -> None:
    _check_floats(grad_out=grad_out)
    if mask.packed() != mask_of(grad_out):
        raise ArgumentError(f"mask should be {_describe(mask_of(grad_out))}, a bit an element, not {_describe(mask)}")
    if order is not None and sorted(order) != list(range(grad_out.ndim)):
        raise ArgumentError(f"order should list each of the {grad_out.ndim} dimensions once, not {list(order)}")


def check_learnable_backward(
    grad_out: TensorSpec,
    input: TensorSpec,
    scale: TensorSpec,
    zero_point: TensorSpec,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> None:
    check_learnable(input, scale, zero_point, quant_min, quant_max, axis)
    if (grad_out.shape, grad_out.dtype) != (input.shape, input.dtype):
        raise ArgumentError(f"grad_out is {_describe(grad_out)}, but the input is {_describe(input)}")
    if not quant_min <= 0 <= quant_max:
        raise ArgumentError(f"learnable gradients need a range that includes 0, not {quant_min} to {quant_max}")


def _rows(*defaults: Callable[[Row], Row]) -> Callable[[Row], list[Row]]:
    """A row needs nothing but the input's shape."""

    def complete(row: Row) -> list[Row]:
        for default in defaults:
            row = default(row) | row
        return [row]

    vars(complete)["other_keys"] = ()
    return complete


def _numbers(row: Row) -> Row:
    return _RANGE | {"scale": 0.05, "zero_point": row.get("quant_min", 0)}


def _parameters(size: int, zero_point_dtype: str) -> Row:
    shapes = {"scale_shape": (size,), "zero_point_shape": (size,)}
    return _RANGE | shapes | {"scale_dtype": "float32", "zero_point_dtype": zero_point_dtype}


def _per_tensor(zero_point_dtype: str) -> Callable[[Row], Row]:
    return lambda row: _parameters(1, zero_point_dtype)


def _per_channel(zero_point_dtype: str) -> Callable[[Row], Row]:
    def defaults(row: Row) -> Row:
        sizes = dict(enumerate(row.get("input_shape") or ()))
        return {"axis": 1} | _parameters(sizes.get(row.get("axis", 1), 1), zero_point_dtype)

    return defaults


def _gradient(row: Row) -> Row:
    return {f"grad_out_{key}": row[f"input_{key}"] for key in ("shape", "dtype") if f"input_{key}" in row}


def _mask(row: Row) -> Row:
    return {"mask_shape": (ceil_div(math.prod(row.get("grad_out_shape") or ()), 8),), "mask_dtype": "uint8"}


per_tensor_rows = _rows(_numbers)
tensor_qparams_rows = _rows(_per_tensor("int32"))
per_channel_rows = _rows(_per_channel("int32"))
masked_backward_rows = _rows(_mask)
learnable_per_tensor_rows = _rows(_per_tensor("float32"))
learnable_per_channel_rows = _rows(_per_channel("float32"))
learnable_per_tensor_backward_rows = _rows(_per_tensor("float32"), _gradient)
learnable_per_channel_backward_rows = _rows(_per_channel("float32"), _gradient)
