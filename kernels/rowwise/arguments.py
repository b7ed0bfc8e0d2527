"""Which arguments the ops accept, and how a manifest row may give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autotune import ArgumentError, Workload

from .problem import PARAMETERS, STATISTICS, first_of, implied_dim, kind_of, row_axes
from .reference import default_eps, reduction_of

Row = dict[str, Any]
_X_KEYS = tuple(f"x_{key}" for key in ("shape", "dtype", "strides", "align"))


class DimensionError(ArgumentError, IndexError):
    """PyTorch raises an IndexError for these."""


def validate(workload: Workload) -> None:
    first, kind = first_of(workload), kind_of(workload.op)
    for name, spec in workload.present.items():
        is_cast = kind == "softmax" and workload.statics.get("dtype") is not None
        if name != "target" and not (spec.torch_dtype.is_floating_point or is_cast):
            raise ArgumentError(f"{workload.op} needs {name} to hold floats, not {spec.dtype}")
    for name, value in workload.statics.items():
        if name.endswith("dtype") and not (
            value is None or (isinstance(value, torch.dtype) and value.is_floating_point)
        ):
            raise ArgumentError(f"{name} must be a floating-point dtype, not {value}")
    shapes = dict.fromkeys(("residual", "grad_out", "grad_sum"), first.shape)
    if kind == "softmax":
        most, dim = max(first.ndim, 1), workload["dim"]
        if dim is not None and not -most <= dim < most:
            raise DimensionError(
                f"Dimension out of range (expected to be in range of [{-most}, {most - 1}], but got {dim})"
            )
    else:
        shapes |= _norm_shapes(workload) if kind == "norm" else _loss_shapes(workload)
    for name, spec in workload.present.items():
        if spec.shape != shapes.get(name, spec.shape):
            raise ArgumentError(
                f"Expected {name} of shape {list(shapes[name])} for an input of shape {list(first.shape)}, "
                f"but got {list(spec.shape)}"
            )


def _norm_shapes(workload: Workload) -> dict[str, tuple[int, ...]]:
    shape, normalized = workload["input"].shape, workload["normalized_shape"]
    if not isinstance(normalized, tuple) or not normalized:
        raise ArgumentError(f"Expected normalized_shape to be a sequence of at least one size, but got {normalized}")
    if shape[-len(normalized) :] != normalized:
        raise ArgumentError(
            f"Given normalized_shape={list(normalized)}, expected input with shape "
            f"[*, {', '.join(map(str, normalized))}], but got input of size {list(shape)}"
        )
    return dict.fromkeys(PARAMETERS, normalized) | dict.fromkeys(STATISTICS, shape[: -len(normalized)])


def _loss_shapes(workload: Workload) -> dict[str, tuple[int, ...]]:
    shape, target, statics = workload["input"].shape, workload["target"], workload.statics
    reduction = reduction_of(statics.get("size_average"), statics.get("reduce"), statics["reduction"])
    is_soft, (start, stop) = target.torch_dtype.is_floating_point, row_axes(workload)
    if not shape:
        raise DimensionError("cross_entropy needs an input with a dimension for the classes, not a scalar")
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"{reduction} is not a valid value for reduction; it is 'none', 'mean' or 'sum'")
    if not 0 <= statics["label_smoothing"] <= 1:
        raise ArgumentError(f"label_smoothing must be between 0.0 and 1.0. Got: {statics['label_smoothing']}")
    if not is_soft and target.dtype not in ("int64", "uint8"):
        raise ArgumentError(f"expected target to hold classes as int64 or uint8, or probabilities, not {target.dtype}")
    if is_soft and statics["ignore_index"] >= 0:
        raise ArgumentError("ignore_index is not supported for floating point target")
    if "divisor" in workload.tensors and (workload["divisor"] is None) == (reduction == "mean"):
        raise ArgumentError("give divisor if the reduction is 'mean', and only then")
    rows = (*shape[:start], *shape[stop:])
    if not is_soft and not shape[start] and target.numel:
        raise DimensionError("a target is out of bounds, since the input has no classes")
    shapes = {"weight": shape[start:stop], "divisor": (), "grad_out": rows if reduction == "none" else ()}
    is_lone = not is_soft and len(shape) == 1 and target.shape == (1,)  # PyTorch takes it for a scalar
    return shapes | dict.fromkeys(STATISTICS, rows) | ({} if is_lone else {"target": shape if is_soft else rows})


def canonical(workload: Workload) -> dict[str, Any]:
    first, statics = first_of(workload), workload.statics
    own = first.torch_dtype
    if residual := workload.tensors.get("residual"):
        own = torch.promote_types(own, residual.torch_dtype)
    plain: dict[str, Any] = {name: None for name in ("dtype", "out_dtype", "input_dtype") if statics.get(name) == own}
    if "dim" in statics:
        plain["dim"] = implied_dim(statics["dim"], first.ndim)
    if "reduce" in statics:
        reduction = reduction_of(statics["size_average"], statics["reduce"], statics["reduction"])
        plain |= {"size_average": None, "reduce": None, "reduction": reduction}
    return plain


def rows_for(op: str) -> Callable[[Row], list[Row]]:
    """A row needs only the input's shape. It may call the input `x`, as TileOPs does."""

    def complete(row: Row) -> list[Row]:
        name = "out" if op.endswith("softmax_backward") else "input"
        row = {f"{name}{key[1:]}" if key in _X_KEYS else key: value for key, value in row.items()}
        if not (shape := row.get(f"{name}_shape")):
            return [row]
        implied = {"norm": _of_norm, "softmax": _of_softmax, "loss": _of_loss}[kind_of(op)](op, tuple(shape), row)
        return [implied | row | ({"eps": implied["eps"]} if "eps" in implied else {})]

    vars(complete)["other_keys"] = _X_KEYS
    return complete


def _saved(shape: tuple[int, ...], *names: str) -> Row:
    return {f"{name}_shape": shape for name in names} | {f"{name}_dtype": "float32" for name in names}


def _of_norm(op: str, shape: tuple[int, ...], row: Row) -> Row:
    normalized, is_centred = tuple(row.get("normalized_shape") or shape[-1:]), "layer" in op
    implied: Row = {"normalized_shape": normalized, "weight_shape": normalized}
    if op.endswith("backward"):
        implied |= {"grad_out_shape": shape} | _saved(shape[: -len(normalized)], "rstd", *["mean"] * is_centred)
        return implied | (
            {"bias_dtype": getattr(torch, row.get("weight_dtype") or row["dtypes"])} if is_centred else {}
        )
    if is_centred:
        implied["bias_shape"] = normalized
    elif row.get("eps") is None:
        implied["eps"] = default_eps(getattr(torch, row["dtypes"]))
    return implied | ({"residual_shape": shape} if op.startswith("add") else {})


def _of_softmax(op: str, shape: tuple[int, ...], row: Row) -> Row:
    return {"dim": -1} | ({"grad_out_shape": shape} if op.endswith("backward") else {})


def _of_loss(op: str, shape: tuple[int, ...], row: Row) -> Row:
    rows, reduction = (shape[0], *shape[2:]) if len(shape) > 1 else (), row.get("reduction", "mean")
    is_soft = tuple(row.get("target_shape") or rows) != rows
    implied: Row = {} if is_soft else {"target_shape": rows, "target_dtype": "int64"}
    if op.endswith("backward"):
        implied |= {"grad_out_shape": rows if reduction == "none" else ()} | _saved(rows, "peak", "log_sum")
        implied |= _saved((), "divisor") if reduction == "mean" else {}
    return implied
