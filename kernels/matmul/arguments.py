"""Which arguments the products accept, and how a manifest row may give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from autotune import ArgumentError, Workload

from .problem import ROLES, output_shape

Row = dict[str, Any]
_SIZES = ("m", "n", "k")


def validate(workload: Workload) -> None:
    """The messages begin as PyTorch's do."""
    op, (left, right, addend) = workload.op, ROLES[workload.op]
    first, second = workload[left], workload[right]
    if op != "linear":
        for name in (left, right):
            if workload[name].ndim != 2:
                raise ArgumentError(f"{name} must be a matrix, got {workload[name].ndim}-D tensor")
    elif first.ndim == 0 or second.ndim not in (1, 2):
        raise ArgumentError(
            f"both arguments to linear need to be at least 1D, and weight at most 2D, but they are "
            f"{first.ndim}D and {second.ndim}D"
        )
    sizes = second.shape[::-1] if op == "linear" else second.shape
    if first.shape[-1] != sizes[0]:
        shapes = " and ".join("x".join(map(str, shape)) for shape in (first.shape, sizes))
        raise ArgumentError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    for name, spec in workload.present.items():
        if spec.dtype != second.dtype:
            raise ArgumentError(f"{name} and {right} must have the same dtype, but got {spec.dtype} and {second.dtype}")
    if addend in workload.present:
        spec, out = workload[addend], output_shape(op, workload.present)
        if spec.ndim > len(out) or any(a not in (1, b) for a, b in zip(spec.shape[::-1], out[::-1], strict=False)):
            raise ArgumentError(f"{addend} of shape {list(spec.shape)} cannot be expanded to the result's {list(out)}")


def _stored(name: str, shape: Sequence[int], transposed: bool) -> Row:
    """`shape` is that of the memory."""
    if transposed and len(shape) == 2:
        return {f"{name}_shape": tuple(shape[::-1]), f"{name}_strides": (1, shape[1])}
    return {f"{name}_shape": tuple(shape)}


def rows_for(op: str) -> Callable[[Row], list[Row]]:
    """Lets a row give a product by its sizes, as TileOPs' rows do: `m` rows, `k` reduced and `n` columns."""
    left, right, addend = ROLES[op]
    keys = {
        "addmm": (*_SIZES, "trans_a", "trans_b"),
        "mm": (*_SIZES, "trans_a", "trans_b", "a_shape", "a_dtype", "b_shape", "b_dtype"),
        "linear": _SIZES,
    }[op]

    def complete(row: Row) -> list[Row]:
        given = {key: row[key] for key in keys if key in row}
        if not given:
            return [row]
        trans_a, trans_b = given.get("trans_a", False), given.get("trans_b", op != "addmm")
        if not isinstance(trans_a, bool) or not isinstance(trans_b, bool):
            raise ArgumentError("trans_a and trans_b must be true or false")
        made = {f"{name}_dtype": given[key] for name, key in ((left, "a_dtype"), (right, "b_dtype")) if key in given}
        if "a_shape" in given and "b_shape" in given:
            a, b = given["a_shape"], given["b_shape"]
        elif all(type(given.get(size)) is int and given[size] >= 0 for size in _SIZES):
            m, n, k = (given[size] for size in _SIZES)
            a, b = (k, m) if trans_a else (m, k), (n, k) if trans_b else (k, n)
            made |= {f"{addend}_shape": (m, n)} if op == "addmm" else {}
        else:
            raise ArgumentError(f"give m, n and k as whole numbers, or only {left}_shape and {right}_shape")
        made |= _stored(left, a, trans_a) | _stored(right, b, trans_b and op != "linear")
        return [made | {key: value for key, value in row.items() if key not in given}]

    vars(complete)["other_keys"] = keys
    return complete
