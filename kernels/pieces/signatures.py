"""What a kernel's signature is written in."""

from typing import Literal, TypeAlias

import tilelang.language as T

from autotune import TensorSpec

from .types import Buffer, Expr

Absent: TypeAlias = Literal[False]
ABSENT: Absent = False
"""The type of a parameter that this workload does not have. TileLang leaves it out, and the body sees this value."""


def tensor(spec: TensorSpec | None) -> Buffer | Absent:
    """The type of a parameter with the spec's shape, dtype and strides."""
    if spec is None:
        return ABSENT
    if not spec.strides:
        return T.Tensor(spec.shape, spec.dtype)
    # TileLang warns of each constant stride of 0.
    strides = [stride or T.dynamic(f"stride{axis}") for axis, stride in enumerate(spec.strides)]
    return T.StridedTensor(spec.shape, strides, spec.dtype)


def tensor_of_any_size(spec: TensorSpec | None) -> Buffer | Absent:
    """Likewise for a generic kernel, which is built from the rank and the dtype alone."""
    if spec is None:
        return ABSENT
    shape = [T.dynamic(f"size{axis}", "int64") for axis in range(spec.ndim)]
    if spec.ndim == 1:
        return T.Tensor(shape, spec.dtype)
    return T.StridedTensor(shape, [T.dynamic(f"stride{axis}", "int64") for axis in range(spec.ndim)], spec.dtype)


def as_size(parameter: Expr) -> Expr:
    """A generic kernel's int64 size. The mask spares divisions their tests of sign, and stops a macro renaming it."""
    return parameter & T.int64(2**63 - 1)
