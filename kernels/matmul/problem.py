"""What a kernel needs to know of a call: `out = alpha * left @ right + beta * addend`, whichever op it came from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS, ceil_div
from ..pieces.types import Expr
from ..pieces.varying import as_rows, symbol_of, with_numbers

ROLES = {"addmm": ("mat1", "mat2", "input"), "mm": ("input", "mat2", ""), "linear": ("input", "weight", "bias")}
"""The names of each op's left operand, right operand and addend."""
VECTOR_BYTES = 16
_MARGIN = 512


@dataclass(frozen=True)
class Matrix:
    """A tensor as `height` runs of `width` neighbouring elements, `pitch` apart. If `transposed`, runs are columns."""

    height: int
    width: int
    pitch: int
    transposed: bool

    @classmethod
    def of(cls, spec: TensorSpec) -> Matrix | None:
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
        return cls(height, width, pitch, transposed) if pitch >= width else None


@dataclass(frozen=True)
class Vector:
    """An addend that is the same in every row, or in every column. A stride is 0 along a dimension that is repeated."""

    down: int
    across: int

    @classmethod
    def of(cls, spec: TensorSpec, out: tuple[int, ...]) -> Vector | None:
        strides = [stride * (size > 1) for size, stride in zip(spec.shape, spec.element_strides, strict=True)]
        *leading, across = strides or [0]
        if not any(leading):
            return cls(0, across)
        return cls(leading[0], 0) if len(out) == 2 and not across else None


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
    varies: str | None = None  # `rows` or `depth`, which a kernel then takes at run time

    @staticmethod
    def of(workload: Workload) -> Problem:
        varies = next(iter(workload.dynamic_sizes), None)
        problem = _problem(workload.op, tuple(with_numbers(workload).present.items()), workload["tf32"], varies)
        return problem if (symbol := symbol_of(workload)) is None else problem._with_size(symbol)

    def _with_size(self, size: Expr) -> Problem:
        """The size that varies is the height of each matrix that has it, so pitches and vectors stay as they are."""
        left = replace(self.left, height=size)
        if self.varies == "depth":
            return replace(self, depth=size, left=left, right=replace(self.right, height=size))
        addend = replace(self.addend, height=size) if isinstance(self.addend, Matrix) else self.addend
        return replace(self, rows=size, left=left, addend=addend)

    @property
    def has_whole_vectors(self) -> bool:
        """Whether each row of the result is made of them."""
        return self.columns * self.itemsize % VECTOR_BYTES == 0

    @property
    def uses_tensor_cores(self) -> bool:
        return self.itemsize == 2 or self.tf32


@lru_cache(maxsize=256)
def _problem(op: str, present: tuple[tuple[str, TensorSpec], ...], tf32: bool, varies: str | None) -> Problem:
    """Cached, because a search asks about every config."""
    tensors = dict(present)
    first, (left, right, addend) = tensors[ROLES[op][0]], readers_of(op, tensors)
    if left is None or right is None:
        raise ValueError(f"an operand of {op} is in a layout that no kernel reads")
    sizes = math.prod(first.shape[:-1]), _right_of(op, tensors).shape[1], first.shape[-1]
    return Problem(*sizes, first.dtype, first.itemsize, tf32, left, right, addend, varies)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _right_of(op: str, tensors: Mapping[str, TensorSpec]) -> TensorSpec:
    spec = tensors[ROLES[op][1]]
    if op != "linear":
        return spec
    shape, strides = (1, *spec.shape)[-2:], (0, *spec.element_strides)[-2:]
    return TensorSpec(shape[::-1], spec.dtype, strides[::-1], spec.align)


def as_linear(workload: Workload) -> Workload | None:
    """The `linear` of two matrices that reads the same memory, if there is one."""
    left_name, _, addend_name = ROLES[workload.op]
    left, right, addend = (
        workload[left_name],
        _right_of(workload.op, workload.present),
        workload.tensors.get(addend_name),
    )
    if (addend and addend.shape != right.shape[1:]) or (left.ndim != 2 and left.strides):
        return None
    rows = TensorSpec((math.prod(left.shape[:-1]), left.shape[-1]), left.dtype, left.strides, left.align)
    weight = TensorSpec(right.shape[::-1], right.dtype, right.element_strides[::-1], right.align)
    return Workload("linear", {"input": rows, "weight": weight, "bias": addend}, workload.statics)


def first_product(workload: Workload) -> Workload:
    """The `linear` that a fused op begins with. Any other op is its own."""
    if workload.op in ROLES:
        return workload
    tensors = {name: workload.tensors.get(name) for name in ROLES["linear"]}
    dynamic = {name: sizes for name, sizes in workload.dynamic.items() if name in tensors}
    return replace(workload, op="linear", tensors=tensors, statics={"tf32": workload["tf32"]}, dynamic=dynamic)


def varied(workload: Workload) -> Workload | None:
    """A product's rows vary with a batch. So does the depth of a weight's gradient, which is a sum over them."""
    left_name, right_name, addend_name = ROLES[workload.op]
    left, addend = as_rows(workload[left_name]), workload.tensors.get(addend_name)
    if left is None or workload[right_name].ndim != 2 or left.shape[1] == 1:
        return None
    first, second = Matrix.of(left), Matrix.of(_right_of(workload.op, workload.present))
    if first is None or second is None:
        return None
    if first.transposed:
        is_summed = workload.op != "linear" and not second.transposed
        dynamic = {left_name: {1: "depth"}, right_name: {0: "depth"}}
        return replace(workload, dynamic=dynamic) if is_summed and min(first.width, second.width) > 1 else None
    if first.height == 1 and first.width * left.itemsize % VECTOR_BYTES:  # more rows would be padded, and one is not
        return None
    dynamic = {left_name: {0: "rows"}}
    if addend and math.prod(addend.shape[:-1]) > 1:
        if workload.op == "linear" or addend.strides:
            return None
        dynamic[addend_name] = {0: "rows"}
    elif addend and addend.ndim > 2:
        return None
    return replace(workload, tensors={**workload.tensors, left_name: left}, dynamic=dynamic)


def output_shape(op: str, tensors: Mapping[str, TensorSpec]) -> tuple[int, ...]:
    left, right = (tensors[name].shape for name in ROLES[op][:2])
    return (*left[:-1], *(right[:-1] if op == "linear" else right[1:]))


def output_of(workload: Workload) -> TensorSpec:
    return TensorSpec(output_shape(workload.op, workload.present), workload[ROLES[workload.op][0]].dtype)


def readers_of(
    op: str, tensors: Mapping[str, TensorSpec]
) -> tuple[Matrix | None, Matrix | None, Matrix | Vector | None]:
    """How the left operand, the right one and the addend are read where they lie. None for one that cannot be."""
    left_name, _, addend_name = ROLES[op]
    operands = Matrix.of(tensors[left_name]), Matrix.of(_right_of(op, tensors))
    if (addend := tensors.get(addend_name)) is None:
        return *operands, None
    shape = output_shape(op, tensors)
    return *operands, Vector.of(addend, shape) or (Matrix.of(addend) if addend.shape == shape else None)


class Specs(NamedTuple):
    """A kernel's tensors, in the order in which the ops take them. Only `addmm` has `addend`, and `linear` `bias`."""

    addend: TensorSpec | None
    left: TensorSpec
    right: TensorSpec
    bias: TensorSpec | None
    out: TensorSpec

    @classmethod
    def of(cls, workload: Workload) -> Specs:
        # TileLang has no tensors without dimensions.
        given = {**workload.present, "out": output_of(workload)}
        specs = {name: spec if spec.ndim else replace(spec, shape=(1,)) for name, spec in given.items()}
        left, right, _ = ROLES[workload.op]
        addend = specs["input"] if workload.op == "addmm" else None
        return cls(addend, specs[left], specs[right], specs.get("bias"), specs["out"])


def supported(workload: Workload) -> bool:
    return workload[ROLES[workload.op][0]].dtype in FLOATS


def spans_fit_int32(workload: Workload) -> bool:
    """The margin is for positions past the end, which are computed before they are tested."""
    problem = Problem.of(workload)
    out = Matrix(problem.rows, problem.columns, problem.columns, False)
    matrices = [each for each in (problem.left, problem.right, problem.addend, out) if isinstance(each, Matrix)]
    return all((each.height + _MARGIN) * (each.pitch + _MARGIN) < 2**31 for each in matrices)


def cost(workload: Workload) -> tuple[int, int]:
    """An expanded tensor is read once."""
    out = output_of(workload)
    stored = sum(
        math.prod(size for size, stride in zip(spec.shape, spec.element_strides, strict=True) if stride or not size)
        for spec in workload.present.values()
    )
    depth = workload[ROLES[workload.op][0]].shape[-1]
    return (stored + out.numel) * out.itemsize, (2 * depth + (len(workload.present) == 3)) * out.numel
