"""Which arguments the products accept. The messages begin as PyTorch's do."""

from __future__ import annotations

from typing import Any

from autotune import ArgumentError

from .problem import ROLES, output_shape


def validate(workload: Any) -> None:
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
    if spec := workload.tensors.get(addend):
        out = output_shape(op, workload.tensors)
        if spec.ndim > len(out) or any(a not in (1, b) for a, b in zip(spec.shape[::-1], out[::-1], strict=False)):
            raise ArgumentError(f"{addend} of shape {list(spec.shape)} cannot be expanded to the result's {list(out)}")
