"""A rotary embedding as rows: where each lies in the tensors, and which calls one kernel serves. No TileLang here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch

from autotune import ArgumentError, TensorSpec, Workload

from ..pieces.sizes import FLOATS
from ..pieces.types import Index
from ..pieces.varying import with_numbers
from ..pointwise import layout


@dataclass(frozen=True)
class Problem:
    """Rows are numbered in the order of the result's memory."""

    inputs: Mapping[str, TensorSpec]  # as a kernel takes them; a size that varies is a number here
    declared: Mapping[str, TensorSpec]  # the same, with a symbol for such a size while a kernel is traced
    interleaved: bool
    is_backward: bool

    @classmethod
    def of(cls, workload: Workload) -> Problem:
        inputs = layouts(with_numbers(workload))
        declared = workload.present if workload.varies else inputs
        return cls(inputs, declared, workload["interleaved"], workload.op.endswith("_backward"))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs["input"].shape

    @property
    def half(self) -> int:
        return self.shape[-1] // 2

    @cached_property
    def axes(self) -> list[int]:
        """All but the last, innermost first."""
        order = layout.memory_order([self.inputs["input"]], self.shape)
        return [axis for axis in order if axis != len(order) - 1]

    @property
    def rows(self) -> Index:
        return math.prod(self.declared["input"].shape[:-1])

    @cached_property
    def out(self) -> TensorSpec:
        dtype = reduce(torch.promote_types, (spec.torch_dtype for spec in self.inputs.values()))
        dense = layout.dense(self.shape, [len(self.shape) - 1, *self.axes], str(dtype))
        return dense if dense.strides else TensorSpec(self.declared["input"].shape, dense.dtype)

    @property
    def is_large(self) -> bool:
        return layout.needs_64_bits(math.prod(self.shape), *(spec.extent for spec in self.inputs.values()))

    def width(self, vector_bytes: int) -> int:
        """The elements in the widest vector at which each half of each row begins."""
        limits = [self.half, max(vector_bytes // self.out.itemsize, 1)]
        for spec in self.inputs.values():
            limits += [spec.align // spec.itemsize, *layout.broadcast_strides(spec, self.shape)[:-1]]
        return math.gcd(*limits)

    def start(self, name: str, row: Index, width: int = 1) -> Index:
        """Where a row begins in this input, counted in vectors."""
        spec, sizes = self.declared[name], self.declared["input"].shape
        total = row * 0
        for axis in self.axes:
            own = axis - len(sizes) + spec.ndim
            if own >= 0 and self.inputs[name].shape[own] > 1:
                stride = spec.strides[own] // width if spec.strides else math.prod(spec.shape[own + 1 : -1])
                stride *= 1 if spec.strides else self.shape[-1] // width
                total += (row if axis == self.axes[-1] else row % sizes[axis]) * stride
            row //= sizes[axis]
        return total


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    """A tensor is read in place if the elements of each row are neighbours."""
    return {name: spec if spec.element_strides[-1] == 1 else spec.packed() for name, spec in workload.present.items()}


def covers(workload: Workload) -> bool:
    return all(spec.dtype in FLOATS for spec in workload.present.values())


def output(workload: Workload) -> TensorSpec:
    out = Problem.of(workload).out
    return out if out.strides else TensorSpec(workload["input"].shape, out.dtype)


def validate(input: TensorSpec, cos: TensorSpec, sin: TensorSpec) -> None:
    if not input.ndim or input.shape[-1] % 2:
        raise ArgumentError(f"the last size of input must be even, but its shape is {list(input.shape)}")
    for name, spec in (("input", input), ("cos", cos), ("sin", sin)):
        if not spec.torch_dtype.is_floating_point:
            raise ArgumentError(f"{name} must be a floating-point tensor, not {spec.dtype}")
        pairs = zip(reversed(spec.shape), reversed(input.shape), strict=False)
        if spec.shape[-1:] != input.shape[-1:] or spec.ndim > input.ndim or any(a not in (1, b) for a, b in pairs):
            raise ArgumentError(
                f"{name} must have the last size of input, and broadcast to it: {list(spec.shape)} does not to "
                f"{list(input.shape)}"
            )


def varied(workload: Workload) -> Workload | None:
    """Dimensions that continue each other in every tensor become one. All of those vary, but for the heads."""
    problem, specs = Problem.of(workload), workload.present
    if problem.inputs != specs:
        return None
    shape, strides = problem.shape, {name: layout.broadcast_strides(specs[name], problem.shape) for name in specs}
    groups: list[list[int]] = []  # of axes, the outermost first
    for axis in (axis for axis in reversed(problem.axes) if shape[axis] > 1):
        if groups and all(each[groups[-1][-1]] == shape[axis] * each[axis] for each in strides.values()):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    views = {name: layout.merged(spec, shape, [*groups, [len(shape) - 1]]) for name, spec in specs.items()}
    count = len(groups) - (len(groups) > 1 and views["cos"].shape[-2] == 1)
    if not 1 <= count <= 2 or any(view.strides and not (count == 1 and _has_room(view)) for view in views.values()):
        return None  # a stride would depend on a size that varies
    if layout.needs_64_bits(*(2**count * max(view.extent, view.numel) for view in views.values())):
        return None
    names = dict(enumerate(("batch", "rows")[-count:]))
    dynamic = {name: {axis: names[axis] for axis in names if view.shape[axis] > 1} for name, view in views.items()}
    found = replace(workload, tensors=views, dynamic={name: axes for name, axes in dynamic.items() if axes})
    return None if Problem.of(found).out.strides else found


def _has_room(view: TensorSpec) -> bool:
    """Whether more rows would come after the last."""
    return view.shape[0] == 1 or view.element_strides[0] >= view.extent - (view.shape[0] - 1) * view.element_strides[0]
