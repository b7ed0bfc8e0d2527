"""A workload as its kernels see it: one run of outer x channels x inner elements, in the order of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS, ceil_div
from ..pieces.types import Index

LARGEST_LEVEL = 2**23  # float32 holds the difference of any two levels exactly
_ACTIVATIONS = ("input", "out", "grad_out", "grad_input")


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions from outermost to innermost, as `torch.empty_like` would order them; None if they are in order."""
    movable = [axis for axis, size in enumerate(shape) if size != 1 and strides[axis] != 0]
    moved = sorted(movable, key=lambda axis: (-strides[axis], -shape[axis]))
    if moved == movable:
        return None
    return [moved.pop(0) if axis in movable else axis for axis in range(len(shape))]


def dense(spec: TensorSpec, order: Sequence[int] | None) -> TensorSpec:
    if order is None:
        return spec.packed()
    inside = {axis: order[position + 1 :] for position, axis in enumerate(order)}
    strides = tuple(math.prod(spec.shape[each] for each in inside[axis]) for axis in range(spec.ndim))
    return TensorSpec(spec.shape, spec.dtype, strides)


def like_input(input: TensorSpec) -> TensorSpec:
    return dense(input, memory_order(input.shape, input.strides) if input.strides else None)


def mask_of(input: TensorSpec) -> TensorSpec:
    """A bit for each element, in the order of memory."""
    return TensorSpec((ceil_div(input.numel, 8),), "uint8")


def gradient_of(parameter: TensorSpec) -> TensorSpec:
    return TensorSpec(parameter.shape, parameter.dtype if parameter.torch_dtype.is_floating_point else "float32")


def _activations(workload: Workload) -> TensorSpec:
    if "input" in workload.tensors:
        return like_input(workload["input"])
    return dense(workload["grad_out"], workload["order"])


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    """Every large tensor takes the layout of the result; one that has another is copied."""
    return dict.fromkeys(_ACTIVATIONS, _activations(workload))


def supported(workload: Workload) -> bool:
    levels = (workload.statics.get(name, 0) for name in ("quant_min", "quant_max"))
    return (
        _activations(workload).dtype in FLOATS
        and all(spec.dtype in (*FLOATS, "uint8", "int32", "int64") for spec in workload.present.values())
        and all(abs(level) <= LARGEST_LEVEL for level in levels)
    )


@dataclass(frozen=True)
class Problem:
    """In a generic kernel the sizes are expressions."""

    workload: Workload
    outer: Index
    channels: Index
    inner: Index

    @classmethod
    def of(cls, workload: Workload) -> Problem:
        x, axis = _activations(workload), workload.statics.get("axis")
        if axis is None or x.shape[axis] == 1 or x.numel == 0:
            return cls(workload, 1, 1, x.numel)
        channels, inner = x.shape[axis], x.element_strides[axis]
        return cls(workload, x.numel // (channels * inner), channels, inner)

    @property
    def period(self) -> Index:
        """The elements after which the channels repeat."""
        return self.channels * self.inner

    @property
    def numel(self) -> Index:
        return self.outer * self.period

    @property
    def generic(self) -> bool:
        return not isinstance(self.inner, int)

    @property
    def one_channel(self) -> bool:
        return isinstance(self.channels, int) and self.channels == 1

    @property
    def index_dtype(self) -> str:
        """The margin is for positions past the end, which are computed before they are tested."""
        return "int64" if self.generic or self.numel >= 2**30 else "int32"

    @property
    def per_channel(self) -> bool:
        return "axis" in self.workload.statics

    @property
    def forward(self) -> bool:
        return "grad_out" not in self.workload.tensors

    @property
    def learnable(self) -> bool:
        return "learnable" in self.workload.op

    @property
    def reduces(self) -> bool:
        return self.learnable and not self.forward

    @property
    def activations(self) -> TensorSpec:
        """Any of the large tensors, which `layouts` has made alike."""
        return _with_dimensions(self.workload["input" if self.forward else "grad_out"])

    @property
    def x(self) -> TensorSpec:
        """The same, flattened."""
        return TensorSpec((self.numel,), self.activations.dtype)

    @property
    def takes_numbers(self) -> bool:
        """Whether the scale and the zero point are numbers, and not tensors."""
        return self.forward and "scale" not in self.workload.tensors

    @property
    def scale(self) -> TensorSpec:
        return _with_dimensions(self.workload["scale"])

    @property
    def zero_point(self) -> TensorSpec:
        return _with_dimensions(self.workload["zero_point"])

    @property
    def mask(self) -> TensorSpec:
        return TensorSpec((ceil_div(self.numel, 8),), "uint8")


def _with_dimensions(spec: TensorSpec) -> TensorSpec:
    """TileLang has no tensors without any."""
    return spec if spec.ndim else replace(spec, shape=(1,))


def run_time_sizes(workload: Workload) -> dict[str, int]:
    """What a generic kernel is told at each call."""
    problem = Problem.of(workload)
    return {"outer": problem.outer, "channels": problem.channels, "inner": problem.inner}


def cost(workload: Workload) -> tuple[int, int]:
    """Bytes moved, and operations."""
    problem = Problem.of(workload)
    x = problem.x
    if problem.reduces:
        return 3 * x.nbytes, 14 * x.numel
    return 2 * x.nbytes + (0 if problem.learnable else mask_of(x).nbytes), (7 if problem.forward else 1) * x.numel
