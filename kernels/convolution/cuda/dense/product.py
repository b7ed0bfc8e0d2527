"""A convolution or one of its gradients as a matrix product whose operands are never built. No TileLang here.

The product's rows, columns and depth each count through some of the convolution's axes, and every tensor is addressed
by sums of multiples of their coordinates. In NCHW:

                        rows              columns                     depth
    forward             output channel    image, y, x                 input channel, tap
    input's gradient    input channel     image, y, x                 output channel, tap
    weight's gradient   output channel    input channel, tap          image, y, x
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ....pieces.sizes import ceil_div
from ....pieces.types import Index
from ...problem import Problem
from .limits import LARGE

Axes = tuple[str, ...]
"""Outermost first."""
Form = Mapping[str, int]
"""A multiple of each axis's coordinate. The coordinate of `one` is 1."""

VECTOR_BYTES = 16


def evaluate(form: Form, coordinates: Mapping[str, Index]) -> Index:
    return sum(step * coordinates[axis] for axis, step in form.items() if axis in coordinates)


class Phases:
    """Which taps reach which positions of a strided input gradient, along one dimension.

    Positions that are equal modulo the stride meet the same taps, every `tap_step`th, so each phase is one product.
    """

    def __init__(self, problem: Problem, dimension: int) -> None:
        self.axis = "yx"[dimension]
        self.size, self.kernel = problem.in_size[dimension], problem.kernel[dimension]
        self.stride, self.padding = problem.stride[dimension], problem.padding[dimension]
        self.dilation = problem.dilation[dimension]
        self.common = math.gcd(self.stride, self.dilation)
        self.tap_step = self.stride // self.common
        self.count = min(self.stride, self.size)

    def _first_tap(self, phase: Index) -> Index:
        inverse = pow(self.dilation // self.common, -1, self.tap_step)
        return (phase + self.padding) // self.common % self.tap_step * inverse % self.tap_step

    def coordinates(self, phase: Index) -> dict[str, Index]:
        """The shift is where the phase's first position and tap read the output, less `padding // stride`."""
        first = self._first_tap(phase)
        shift = (phase + self.padding % self.stride) // self.stride - first * self.dilation // self.stride
        return {f"phase_{self.axis}": phase, f"first_{self.axis}": first, f"shift_{self.axis}": shift}

    def limits(self, phase: Index) -> dict[str, Index]:
        """How many positions and taps it has."""
        is_met = 1 - ceil_div((phase + self.padding) % self.common, self.common)
        taps = _count(self._first_tap(phase), self.kernel, self.tap_step) * is_met
        return {self.axis: _count(phase, self.size, self.stride), f"tap_{self.axis}": taps}


def _count(start: Index, stop: int, step: int) -> Index:
    """The length of that range, if `start < step`. TileLang miscompiles `(stop - start) // step`."""
    return ceil_div(stop, step) - (start + -stop % step) // step


@dataclass(frozen=True)
class View:
    """A tensor, as the product addresses it."""

    name: str
    offset: Form
    bounds: tuple[tuple[Form, int], ...]  # an element is padding unless each form is in range(size)


@dataclass(frozen=True)
class Side:
    """An operand, and how it is best read."""

    view: View
    axes: Axes  # those of the result's rows, or of its columns
    transposed: bool  # whether vectors run along them, and not along the depth
    vector: int


class Product:
    """`result[row, column]` sums `left[row, depth] * right[column, depth]`. The result is contiguous along columns."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.tensors = problem, problem.tensors
        self.itemsize = self.tensors[[*self.tensors][-1]].itemsize
        ins, outs = problem.in_channels // problem.groups, problem.out_channels // problem.groups
        self.extents = {"group": problem.groups, "image": problem.batch, "in": ins, "out": outs}
        self.phases: dict[str, Phases] = {}
        self.out_channel = {"group": outs, "out": 1}
        forms: dict[str, list[Form]] = {
            "input": [{"image": 1}, {"group": ins, "in": 1}],
            "weight": [self.out_channel, {"in": 1}],
            "out": [{"image": 1}, self.out_channel],
        }
        for dimension, axis in enumerate("yx"):
            for role, form in zip(forms, self._spatial_forms(dimension, axis), strict=True):
                forms[role].append(form)
        views = {
            name.removeprefix("grad_"): self._view(name, forms[name.removeprefix("grad_")])
            for name in self.tensors
            if name != "bias"
        }
        pixels: Axes = ("image", "y", "x")
        channel = "out" if problem.direction == "input" else "in"
        taps_first = problem.channels_last or problem.weight_channels_last
        window: Axes = ("tap_y", "tap_x", channel) if taps_first else (channel, "tap_y", "tap_x")
        sides: list[tuple[View, Axes]]
        if problem.direction == "weight":
            sides, self.depth = [(views["out"], ("out",)), (views["input"], window)], pixels
        elif problem.direction == "input":
            sides, self.depth = [(views["weight"], ("in",)), (views["out"], pixels)], window
        else:
            sides, self.depth = [(views["weight"], ("out",)), (views["input"], pixels)], window
        if problem.channels_last and problem.direction != "weight":
            sides.reverse()
        self.left, self.right = (self._side(*side) for side in sides)
        self.rows, self.columns = self.left.axes, self.right.axes
        self.sizes = [self.size(axes) for axes in (self.rows, self.columns, self.depth)]
        self.result = [*views.values()][-1]
        self.batches = problem.groups * math.prod(phases.count for phases in self.phases.values())
        reaches = [self._reach(form) for view in views.values() for form in (view.offset, *(f for f, _ in view.bounds))]
        self.large = max(*reaches, *self.sizes) >= LARGE

    def _spatial_forms(self, dimension: int, axis: str) -> tuple[Form, Form, Form]:
        """Of the input, the weight and the output. Notes the extents of the axes that they use."""
        problem, tap = self.problem, f"tap_{axis}"
        stride, padding, kernel = problem.stride[dimension], problem.padding[dimension], problem.kernel[dimension]
        if problem.direction != "input":
            self.extents |= {axis: problem.out_size[dimension], tap: kernel}
            return {axis: stride, tap: problem.dilation[dimension], "one": -padding}, {tap: 1}, {axis: 1}
        phases = Phases(problem, dimension)
        self.extents |= {axis: ceil_div(phases.size, stride), tap: ceil_div(kernel, phases.tap_step)}
        read = {axis: 1, tap: -phases.dilation // phases.common, "one": padding // stride}
        if stride == 1:
            return {axis: 1}, {tap: 1}, read
        self.phases[axis] = phases
        phase, first, shift = (f"{name}_{axis}" for name in ("phase", "first", "shift"))
        self.extents |= {phase: stride, first: phases.tap_step, shift: kernel * phases.dilation + 1}
        return {axis: stride, phase: 1}, {tap: phases.tap_step, first: 1}, read | {shift: 1}

    def _view(self, name: str, forms: Sequence[Form]) -> View:
        spec = self.tensors[name]
        forms = [{axis: step for axis, step in form.items() if self.extents.get(axis) != 1} for form in forms]
        offset: dict[str, int] = {}
        for form, stride in zip(forms, spec.element_strides, strict=True):
            offset |= {axis: offset.get(axis, 0) + step * stride for axis, step in form.items()}
        slides = name == ("grad_out" if self.problem.direction == "input" else "input")
        spatial = zip(forms[2:], spec.shape[2:], strict=True) if slides else ()
        return View(name, offset, tuple((form, size) for form, size in spatial if self._leaves(form, size)))

    def _leaves(self, form: Form, size: int) -> bool:
        spans = [step * (self.extents[axis] - 1) for axis, step in form.items() if axis != "one"]
        low, high = (form["one"] + sum(pick(span, 0) for span in spans) for pick in (min, max))
        return low < 0 or high >= size or any(axis.startswith("shift") for axis in form)

    def _reach(self, form: Form) -> int:
        return sum(abs(step) * self.extents.get(axis, 1) for axis, step in form.items())

    def size(self, axes: Axes) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def moving(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if self.extents[axis] > 1)

    def _side(self, view: View, axes: Axes) -> Side:
        across, along = ((self.vector(view, each), -self._distance(view, each)) for each in (axes, self.depth))
        return Side(view, axes, across > along, max(across, along)[0])

    def _distance(self, view: View, axes: Axes) -> float:
        """Between neighbours along `axes`, in memory."""
        return abs(view.offset[moving[-1]]) if (moving := self.moving(axes)) else math.inf

    def vector(self, view: View, axes: Axes) -> int:
        """How many neighbours along `axes` are always adjacent, aligned, and all inside the tensor or all outside."""
        run, merged = 1, set[str]()
        for axis in reversed(self.moving(axes)):
            if view.offset[axis] != run or axis.removeprefix("tap_") in self.phases:
                break
            if any(axis in form and (run > 1 or form[axis] != 1) for form, _ in view.bounds):
                break
            run, merged = run * self.extents[axis], merged | {axis}
            if any(axis in form for form, _ in view.bounds):
                break
        multiples = [VECTOR_BYTES // self.itemsize, run]
        for form, size in ((view.offset, 0), *view.bounds):
            if merged & form.keys():
                multiples += [size, *(step for axis, step in form.items() if axis not in merged)]
        return math.gcd(*multiples)


product_of = lru_cache(maxsize=256)(Product)
