"""A batch-norm workload as its kernels see it: samples x channels x plane.

In channels-last every pixel is a sample, and the plane is 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from autotune import TensorSpec

from ..sizes import FLOATS

_ACTIVATIONS = ("input", "residual", "out", "x", "grad_out", "grad_input", "grad_residual")


def per_channel(x: TensorSpec, dtype: str = "float32") -> TensorSpec:
    return TensorSpec((x.shape[1],), dtype)


def like_activations(x: TensorSpec) -> TensorSpec:
    """The layout of the results: channels-last if the strides are in that order, and otherwise contiguous."""
    if x.strides is None or x.ndim not in (4, 5) or x.shape[1] == 1:
        return x.packed()
    outward = [axis for axis in (1, *range(x.ndim - 1, 1, -1), 0) if x.shape[axis] > 1]
    nested = all(0 < x.strides[a] * x.shape[a] <= x.strides[b] for a, b in pairwise(outward))
    return x.channels_last() if nested else x.packed()


def layouts(workload: Any) -> dict[str, TensorSpec]:
    """Every large tensor takes the layout of the results; one that has another is copied."""
    return dict.fromkeys(_ACTIVATIONS, Problem.of(workload).x)


@dataclass(frozen=True)
class Problem:
    workload: Any
    backward: bool
    training: bool
    relu: bool
    residual: bool
    x: TensorSpec

    @classmethod
    def of(cls, workload: Any) -> Problem:
        backward = "grad_out" in workload.tensors
        residual = bool(workload.statics.get("residual") or workload.tensors.get("residual"))
        x = like_activations(workload.tensors["x" if backward else "input"])
        return cls(workload, backward, workload.statics["training"], "relu" in workload.op, residual, x)

    @property
    def samples(self) -> int:
        return self.x.shape[0] * (math.prod(self.x.shape[2:]) if self.x.strides else 1)

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def plane(self) -> int:
        return 1 if self.x.strides else math.prod(self.x.shape[2:])

    @property
    def length(self) -> int:
        """The elements of one channel."""
        return self.samples * self.plane

    @property
    def reduces(self) -> bool:
        return self.training or self.backward

    @property
    def operands(self) -> tuple[str, ...]:
        """What both passes read. Without a residual, `x` tells where the ReLU was active, and `out` is not read."""
        return ("x", "grad_out", *["out"] * self.residual) if self.backward else ("input",)

    @property
    def late_operands(self) -> tuple[str, ...]:
        """What only the second pass reads."""
        return ("residual",) if self.residual and not self.backward else ()

    @property
    def results(self) -> tuple[str, ...]:
        return ("grad_input", *["grad_residual"] * self.residual) if self.backward else ("out",)

    @property
    def fields(self) -> int:
        """How many sums a channel has."""
        return 2 if self.backward else 4

    @property
    def generic(self) -> bool:
        """Whether its sizes are 64-bit parameters of the kernel."""
        return not isinstance(self.samples, int)

    @property
    def index_dtype(self) -> str:
        """The margin is for positions past the end, which are computed before they are tested."""
        return "int32" if self.x.numel < 2**31 - 2**24 else "int64"

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The kernel's arguments and outputs."""
        tensors = {name: spec for name, spec in self.workload.present.items() if name not in _ACTIVATIONS}
        tensors |= dict.fromkeys((*self.operands, *self.late_operands, *self.results), self.x)
        if self.backward:
            gradient = per_channel(self.x, tensors["weight"].dtype if "weight" in tensors else "float32")
            tensors.update(grad_weight=gradient, grad_bias=gradient)
        elif self.training:
            tensors.update(mean=per_channel(self.x), rstd=per_channel(self.x))
        return tensors

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("eps",) if self.backward else ("momentum", "eps")


def supported(workload: Any) -> bool:
    return all(spec.dtype in FLOATS for spec in workload.present.values())
