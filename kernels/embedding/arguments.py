"""The embedding ops' arguments: which are accepted, what they produce, and how manifest rows abbreviate them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune import ArgumentError, AutotuneError, TensorSpec, Workload

from .problem import Problem

Row = dict[str, Any]  # of a manifest
_MODES = ("sum", "mean", "max")

# An argument that has the shape of the indices has their dynamic dimensions.
LOOKUPS = {0: "batch", -1: "length"}


class IndexRangeError(AutotuneError, IndexError, RuntimeError):
    """PyTorch raises the one from `embedding`, and the other from `embedding_bag`."""


def _check_like(name: str, spec: TensorSpec | None, shape: tuple[int, ...], dtype: str) -> None:
    if spec is not None and (spec.shape, spec.dtype) != (shape, dtype):
        raise ArgumentError(f"{name} must be {dtype}{list(shape)}, not {spec.dtype}{list(spec.shape)}")


def check_lookups(workload: Workload) -> None:
    """What every op of the family needs."""
    tensors = workload.present
    for name, spec in tensors.items():
        if name in ("input", "offsets") and spec.dtype not in ("int32", "int64"):
            raise ArgumentError(f"{name} must be int32 or int64, not {spec.dtype}")
        if name in ("weight", "grad_out") and spec.ndim != 2:
            raise ArgumentError(f"{name} must be 2-D, not of shape {list(spec.shape)}")
    problem, input = Problem.of(workload), tensors["input"]
    if problem.rows < 1 and input.numel:
        raise ArgumentError("every index is out of range, since the table has no rows")
    if (padding := workload.statics.get("padding_idx")) is not None and not -problem.rows <= padding < problem.rows:
        raise ArgumentError(f"padding_idx must be within the table's {problem.rows} rows, not {padding}")
    if problem.mode not in (None, *_MODES):
        raise ArgumentError(f"mode has to be one of sum, mean or max, not {problem.mode!r}")
    if problem.weighted and problem.mode != "sum":
        raise ArgumentError(f"per_sample_weights is only supported for mode='sum', not {problem.mode!r}")
    _check_like("per_sample_weights", tensors.get("per_sample_weights"), input.shape, problem.dtype)
    _check_like("bag_of", tensors.get("bag_of"), input.shape, input.dtype)
    if ("scale" in tensors) != ("zero_point" in tensors):
        raise ArgumentError("give both scale and zero_point, or neither")
    for name in ("scale", "zero_point"):
        _check_like(name, tensors.get(name), (problem.rows,), "float32")
    if problem.quant_max is not None and problem.quant_max < 1:
        raise ArgumentError(f"quant_max must be positive, not {problem.quant_max}")


def check_bags(
    workload: Workload, input: TensorSpec, offsets: TensorSpec | None, mode: str, include_last_offset: bool
) -> None:
    check_lookups(workload)
    if input.ndim not in (1, 2):
        raise ArgumentError(f"input has to be a 1D or 2D tensor, not of shape {list(input.shape)}")
    if input.ndim == 2 and offsets is not None:
        raise ArgumentError("if input is 2D, then offsets has to be None: each of its rows is a bag")
    if input.ndim == 1 and (offsets is None or offsets.ndim != 1):
        raise ArgumentError("if input is 1D, then offsets has to be a 1D tensor")
    if offsets is not None and include_last_offset and offsets.shape[0] < 2:
        raise ArgumentError("with include_last_offset, offsets needs a start for each bag, and the end of the last")
    for option in ("scale_grad_by_freq", "sparse"):
        if mode == "max" and workload[option]:
            raise ArgumentError(f"max mode does not support {option}")


def check_gradient(workload: Workload, grad_out: TensorSpec, input: TensorSpec) -> None:
    check_lookups(workload)
    problem, tensors = Problem.of(workload), workload.present
    count = input.numel if problem.mode is None else grad_out.shape[0]
    _check_like("grad_out", grad_out, (count, problem.dim), problem.dtype)
    _check_like("sizes", tensors.get("sizes"), (count,), input.dtype)
    _check_like("argmax", tensors.get("argmax"), grad_out.shape, input.dtype)
    if ("argmax" in tensors) != (problem.mode == "max"):
        raise ArgumentError("argmax goes with max mode, which needs it and has no sparse gradient")


def check_clipping(workload: Workload, grad: TensorSpec, input: TensorSpec, weight: TensorSpec, sparse: bool) -> None:
    check_lookups(workload)
    _check_like("grad", grad, (input.numel, weight.shape[1]) if sparse else weight.shape, weight.dtype)


def bag_count(workload: Workload) -> int:
    offsets = workload["offsets"]
    return workload["input"].shape[0] if offsets is None else offsets.shape[0] - workload["include_last_offset"]


def _by_bag(workload: Workload, like: str) -> TensorSpec:
    return TensorSpec((bag_count(workload), workload["weight"].shape[1]), workload[like].dtype)


LOOKUP_OUTPUTS = {"out": lambda input, weight: TensorSpec((*input.shape, weight.shape[1]), weight.dtype)}
BAG_OUTPUTS = {
    "out": lambda workload: _by_bag(workload, "weight"),
    "bag_of": lambda input: input.packed(),
    "sizes": lambda workload, input: TensorSpec((bag_count(workload),), input.dtype),
    "argmax": lambda workload, mode: _by_bag(workload, "input") if mode == "max" else None,
}
TABLE_OUTPUTS = {
    "grad_weight": lambda grad_out, num_weights: TensorSpec((num_weights, grad_out.shape[1]), grad_out.dtype)
}


def completed_rows(row: Row) -> list[Row]:
    """Indices are int64 unless the row says otherwise."""
    indices = row.get("input_dtype", "int64")
    implied = {"input_dtype": indices}
    if row.get("offsets_shape") is not None:
        implied["offsets_dtype"] = indices
    return [implied | row]


def _with_saved(*names: str) -> Callable[[Row], list[Row]]:
    """Rows of a backward op, in which what the forward pass saved follows from the other shapes."""

    def rows(row: Row) -> list[Row]:
        (row,) = completed_rows(row)
        gradient = row.get("grad_out_shape") or ()
        argmax = gradient if row.get("mode") == "max" else None
        shapes = {"bag_of": row.get("input_shape"), "sizes": gradient[:1], "argmax": argmax}
        saved = {f"{name}_shape": shapes[name] for name in names}
        return [saved | {f"{name}_dtype": row["input_dtype"] for name in names} | row]

    vars(rows)["other_keys"] = ()
    return rows


vars(completed_rows)["other_keys"] = ()
table_rows = _with_saved("bag_of", "sizes", "argmax")
sparse_rows = _with_saved("bag_of", "sizes")
sample_weight_rows = _with_saved("bag_of")
