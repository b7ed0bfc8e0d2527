"""What a kernel needs to know of a call: `out = alpha * left @ right + beta * addend`, whichever op it came from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from autotune import TensorSpec

from ..sizes import FLOATS, ceil_div

ROLES = {"addmm": ("mat1", "mat2", "input"), "mm": ("input", "mat2", ""), "linear": ("input", "weight", "bias")}
"""The names of each op's left operand, right operand and addend."""
VECTOR_BYTES = 16
_MARGIN = 512


@dataclass(frozen=True)
class Matrix:
    """A tensor as `height` runs of `width` neighbouring elements, `pitch` apart. If `transposed`, runs are columns."""

    name: str
    height: int
    width: int
    pitch: int
    transposed: bool

    @classmethod
    def of(cls, name: str, spec: TensorSpec) -> Matrix | None:
        """The last dimension gives the columns, and the others the rows. None if its strides have no such form."""
        *leading, (columns, across) = zip(spec.shape, spec.element_strides, strict=True)
        moving = [(size, stride) for size, stride in leading if size > 1]
        if any(outer != size * stride for (_, outer), (size, stride) in pairwise(moving)):
            return None
        rows, down = math.prod(spec.shape[:-1]), moving[-1][1] if moving else 0
        if (columns > 1 and across == 1) or (columns == 1 and down != 1):
            height, width, pitch, transposed = rows, columns, down, False
        elif rows == 1 or down == 1:
            height, width, pitch, transposed = columns, rows, across, True
        else:
            return None
        if height == 1:
            pitch = round_up(width, VECTOR_BYTES)
        return cls(name, height, width, pitch, transposed) if pitch >= width else None


@dataclass(frozen=True)
class Vector:
    """An addend that is the same in every row, or in every column. A stride is 0 along a dimension that is repeated."""

    name: str
    down: int
    across: int

    @classmethod
    def of(cls, name: str, spec: TensorSpec, out: tuple[int, ...]) -> Vector | None:
        strides = [stride * (size > 1) for size, stride in zip(spec.shape, spec.element_strides, strict=True)]
        *leading, across = strides or [0]
        if not any(leading):
            return cls(name, 0, across)
        return cls(name, leading[0], 0) if len(out) == 2 and not across else None


@dataclass(frozen=True)
class Problem:
    """`left` is `rows` by `depth`, and `right` is `depth` by `columns`. It is made of a workload that is laid out."""

    rows: int
    columns: int
    depth: int
    dtype: str
    itemsize: int
    tf32: bool
    left: Matrix
    right: Matrix
    addend: Matrix | Vector | None

    @staticmethod
    def of(workload: Any) -> Problem:
        return _problem(workload.op, tuple(workload.present.items()), workload["tf32"])

    @property
    def has_whole_vectors(self) -> bool:
        """Whether each row of the result is made of them."""
        return self.columns * self.itemsize % VECTOR_BYTES == 0

    @property
    def uses_tensor_cores(self) -> bool:
        return self.itemsize == 2 or self.tf32


@lru_cache(maxsize=256)
def _problem(op: str, present: tuple[tuple[str, TensorSpec], ...], tf32: bool) -> Problem:
    """Cached, because a search asks about every config."""
    tensors = dict(present)
    first, (left, right, addend) = tensors[ROLES[op][0]], readers_of(op, tensors).values()
    sizes = math.prod(first.shape[:-1]), _right_of(op, tensors).shape[1], first.shape[-1]
    return Problem(*sizes, first.dtype, first.itemsize, tf32, left, right, addend)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _right_of(op: str, tensors: Any) -> TensorSpec:
    spec = tensors[ROLES[op][1]]
    if op != "linear":
        return spec
    shape, strides = (1, *spec.shape)[-2:], (0, *spec.element_strides)[-2:]
    return TensorSpec(shape[::-1], spec.dtype, strides[::-1], spec.align)


def output_shape(op: str, tensors: Any) -> tuple[int, ...]:
    left, right = (tensors[name].shape for name in ROLES[op][:2])
    return (*left[:-1], *(right[:-1] if op == "linear" else right[1:]))


def output_of(workload: Any) -> TensorSpec:
    return TensorSpec(output_shape(workload.op, workload.tensors), workload[ROLES[workload.op][0]].dtype)


def readers_of(op: str, tensors: Any) -> dict[str, Any]:
    """How each tensor is read where it lies, or None if it cannot be."""
    left, right, addend = ROLES[op]
    readers: dict[str, Any] = {
        left: Matrix.of(left, tensors[left]),
        right: Matrix.of(right, _right_of(op, tensors)),
        addend: None,
    }
    if spec := tensors.get(addend):
        shape = output_shape(op, tensors)
        readers[addend] = Vector.of(addend, spec, shape) or (Matrix.of(addend, spec) if spec.shape == shape else None)
    return readers


def supported(workload: Any) -> bool:
    return workload[ROLES[workload.op][0]].dtype in FLOATS


def spans_fit_int32(workload: Any) -> bool:
    """The margin is for positions past the end, which are computed before they are tested."""
    problem = Problem.of(workload)
    out = Matrix("out", problem.rows, problem.columns, problem.columns, False)
    matrices = [each for each in (problem.left, problem.right, problem.addend, out) if isinstance(each, Matrix)]
    return all((each.height + _MARGIN) * (each.pitch + _MARGIN) < 2**31 for each in matrices)


def cost(workload: Any) -> tuple[int, int]:
    """An expanded tensor is read once."""
    out = output_of(workload)
    stored = sum(
        math.prod(size for size, stride in zip(spec.shape, spec.element_strides, strict=True) if stride or not size)
        for spec in workload.present.values()
    )
    depth = workload[ROLES[workload.op][0]].shape[-1]
    return (stored + out.numel) * out.itemsize, (2 * depth + (len(workload.present) == 3)) * out.numel
