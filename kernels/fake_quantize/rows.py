"""What a manifest row may leave out: everything but the input's shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..sizes import ceil_div

Row = dict[str, Any]
_RANGE = {"quant_min": 0, "quant_max": 255}


def _rows(*defaults: Callable[[Row], Row]) -> Callable[[Row], list[Row]]:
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


per_tensor = _rows(_numbers)
tensor_qparams = _rows(_per_tensor("int32"))
per_channel = _rows(_per_channel("int32"))
masked_backward = _rows(_mask)
learnable_per_tensor = _rows(_per_tensor("float32"))
learnable_per_channel = _rows(_per_channel("float32"))
learnable_per_tensor_backward = _rows(_per_tensor("float32"), _gradient)
learnable_per_channel_backward = _rows(_per_channel("float32"), _gradient)
