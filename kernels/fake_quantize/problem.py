"""A workload as its kernels see it: one run of outer x channels x inner elements, in the order of memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune import TensorSpec

from ..sizes import FLOATS, ceil_div

SIZES = ("outer", "channels", "inner")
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


def _activations(workload: Any) -> TensorSpec:
    if "input" in workload.tensors:
        return like_input(workload["input"])
    return dense(workload["grad_out"], workload["order"])


def layouts(workload: Any) -> dict[str, TensorSpec]:
    """Every large tensor takes the layout of the result; one that has another is copied."""
    return dict.fromkeys(_ACTIVATIONS, _activations(workload))


def supported(workload: Any) -> bool:
    levels = (workload.statics.get(name, 0) for name in ("quant_min", "quant_max"))
    return (
        _activations(workload).dtype in FLOATS
        and all(spec.dtype in (*FLOATS, "uint8", "int32", "int64") for spec in workload.present.values())
        and all(abs(level) <= LARGEST_LEVEL for level in levels)
    )


@dataclass(frozen=True)
class Problem:
    """In a generic kernel the sizes are expressions."""

    workload: Any
    outer: Any
    channels: Any
    inner: Any

    @classmethod
    def of(cls, workload: Any) -> Problem:
        x, axis = _activations(workload), workload.statics.get("axis")
        if axis is None or x.shape[axis] == 1 or x.numel == 0:
            return cls(workload, 1, 1, x.numel)
        channels, inner = x.shape[axis], x.element_strides[axis]
        return cls(workload, x.numel // (channels * inner), channels, inner)

    @classmethod
    def sized(cls, workload: Any, sizes: Mapping[str, Any]) -> Problem:
        if "axis" not in workload.statics:
            return cls(workload, 1, 1, sizes["inner"])
        return cls(workload, *(sizes[name] for name in SIZES))

    @property
    def period(self) -> Any:
        """The elements after which the channels repeat."""
        return self.channels * self.inner

    @property
    def numel(self) -> Any:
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
    def forward(self) -> bool:
        return "grad_out" not in self.workload.tensors

    @property
    def learnable(self) -> bool:
        return "learnable" in self.workload.op

    @property
    def reduces(self) -> bool:
        return self.learnable and not self.forward

    @property
    def source(self) -> str:
        return "input" if self.forward else "grad_out"

    @property
    def result(self) -> str:
        return "out" if self.forward else "grad_input"

    @property
    def x(self) -> TensorSpec:
        """Any of the large tensors, flattened."""
        return TensorSpec((self.numel,), self.workload[self.source].dtype)


def kernel_tensors(workload: Any) -> dict[str, TensorSpec]:
    """The kernel's arguments and outputs. It sees the workload as `layouts` made it, or with no sizes at all."""
    problem = Problem(workload, None, None, None)
    tensors = {name: spec if spec.ndim else replace(spec, shape=(1,)) for name, spec in workload.present.items()}
    x = tensors[problem.result] = tensors[problem.source]
    if problem.reduces:
        tensors |= {f"grad_{name}": gradient_of(tensors[name]) for name in ("scale", "zero_point")}
    elif problem.forward and not problem.learnable:
        tensors["mask"] = TensorSpec((None,), "uint8") if None in x.shape else mask_of(x)
    return tensors


def kernel_scalars(workload: Any) -> tuple[str, ...]:
    if "grad_out" in workload.tensors:
        return ("grad_factor",) if "input" in workload.tensors else ()
    return () if "scale" in workload.tensors else ("scale", "zero_point")


def run_time_sizes(workload: Any) -> dict[str, Any]:
    problem = Problem.of(workload)
    return {name: getattr(problem, name) for name in SIZES}
