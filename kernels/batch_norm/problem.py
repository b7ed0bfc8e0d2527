"""A batch-norm workload as its kernels see it: samples x channels x plane."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from autotune import TensorSpec

DTYPES = ("float16", "bfloat16", "float32")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def per_channel(x: TensorSpec, dtype: str = "float32") -> TensorSpec:
    return TensorSpec((x.shape[1],), dtype)


@dataclass(frozen=True)
class Problem:
    workload: Any
    backward: bool
    training: bool
    x: TensorSpec

    @classmethod
    def of(cls, workload: Any) -> Problem:
        backward = "grad_out" in workload.tensors
        return cls(workload, backward, workload.statics["training"], workload.tensors["x" if backward else "input"])

    @property
    def samples(self) -> int:
        return self.x.shape[0]

    @property
    def channels(self) -> int:
        return self.x.shape[1]

    @property
    def plane(self) -> int:
        return math.prod(self.x.shape[2:])

    @property
    def length(self) -> int:
        """The elements of one channel."""
        return self.samples * self.plane

    @property
    def reduces(self) -> bool:
        return self.training or self.backward

    @property
    def operands(self) -> tuple[str, ...]:
        return ("x", "grad_out") if self.backward else ("input",)

    @property
    def result(self) -> str:
        return "grad_input" if self.backward else "out"

    @property
    def index_dtype(self) -> str:
        """The margin is for positions past the end, which are computed before they are tested."""
        return "int32" if self.x.numel < 2**31 - 2**24 else "int64"

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The kernel's arguments and outputs."""
        tensors = {**self.workload.present, self.result: self.x}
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
    return all(spec.dtype in DTYPES for spec in workload.present.values())
