"""A batch-norm workload as its kernels see it: samples x channels x plane.

A contiguous (N, C, H, W) tensor has N samples and a plane of H * W. In channels-last every pixel is a sample, and the
plane is 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS
from ..pieces.types import Expr, Index
from ..pieces.varying import symbol_of, with_numbers

AFFINE_FIELDS = 3
MOST_VARYING = 2**30  # elements, which leaves 32-bit indices room for positions past the end
_ACTIVATIONS = ("input", "residual", "out", "x", "grad_out", "grad_input", "grad_residual")
_PER_CHANNEL = ("running_mean", "running_var", "weight", "bias", "mean", "rstd", "variance")


@dataclass(frozen=True)
class Problem:
    backward: bool
    training: bool
    activation: str | None  # `relu`, or a key of `activations.ACTIVATIONS`
    residual: bool
    x: TensorSpec  # of every large tensor: they share a shape, a dtype and a layout
    # The arguments of shape (channels,); None where the call has none.
    running_mean: TensorSpec | None
    running_var: TensorSpec | None
    weight: TensorSpec | None
    bias: TensorSpec | None
    mean: TensorSpec | None
    rstd: TensorSpec | None
    variance: TensorSpec | None
    varies: bool = False  # whether a kernel takes the batch at run time
    bounded_batch: Expr | None = None  # the same symbol, with bounds that TileLang can see

    @classmethod
    def of(cls, workload: Workload) -> Problem:
        backward = "grad_out" in workload.tensors
        residual = bool(workload.statics.get("residual") or workload.tensors.get("residual"))
        x = like_activations(with_numbers(workload)["x" if backward else "input"])
        activation = workload.statics.get("activation", "relu" if "relu" in workload.op else None)
        training = workload.statics["training"]
        if (batch := symbol_of(workload)) is not None:
            x = replace(x, shape=(batch, *x.shape[1:]))
        vectors: dict[str, Any] = {name: workload.tensors.get(name) for name in _PER_CHANNEL}
        return cls(backward, training, activation, residual, x, **vectors, varies=workload.varies)

    def with_sizes(self, samples: Index, channels: Index, plane: Index) -> Problem:
        """For a generic kernel, whose sizes are its parameters."""
        return replace(self, x=replace(self.x, shape=(samples, channels, plane)))

    @property
    def generic(self) -> bool:
        """Whether its sizes, or its batch at least, are known only at run time."""
        return not isinstance(self.samples, int)

    @property
    def samples(self) -> int:
        batch = self.x.shape[0] if self.bounded_batch is None else self.bounded_batch
        return batch * self.pixels

    @property
    def pixels(self) -> int:
        """The samples in each item of the batch."""
        return math.prod(self.x.shape[2:]) if self.x.strides else 1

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
        """Whether a first pass sums each channel, before a second one writes the results."""
        return self.training or self.backward

    @property
    def sum_count(self) -> int:
        """How many sums a channel has."""
        return 2 if self.backward else 4

    @property
    def constant_count(self) -> int:
        """How many numbers the first pass needs of a channel on a CPU."""
        return 2 + bool(self.activation) if self.backward else 1

    @property
    def coefficient_count(self) -> int:
        """How many coefficients follow from them."""
        return 4 + bool(self.activation) if self.backward else 3

    @property
    def operand_count(self) -> int:
        """The large tensors that both passes read: the input; or `x`, `grad_out` and one more for a residual."""
        return 2 + self.residual if self.backward else 1

    @property
    def adds_residual(self) -> bool:
        """Whether the second pass reads a residual too."""
        return self.residual and not self.backward

    @property
    def recomputes(self) -> bool:
        """Whether the activation's slope needs its argument, which is then computed again. A ReLU's result will do."""
        return self.activation not in (None, "relu")

    @property
    def reads_out(self) -> bool:
        """Whether the backward pass reads the forward pass's result."""
        return self.residual and not self.recomputes

    @property
    def rereads_residual(self) -> bool:
        """Whether it reads the residual instead."""
        return self.residual and self.recomputes

    @property
    def has_affine(self) -> bool:
        return self.recomputes and not self.backward

    @property
    def has_records(self) -> bool:
        """Whether there are per-channel outputs."""
        return self.reduces or self.has_affine

    @property
    def result_count(self) -> int:
        """The large tensors that are written."""
        return 1 + self.residual if self.backward else 1

    @property
    def saved(self) -> TensorSpec | None:
        """The forward kernel's outputs `mean` and `rstd`."""
        return per_channel(self.x) if self.training else None

    @property
    def affine(self) -> TensorSpec | None:
        """Its output `affine`: the mean, scale and bias that it applied to each channel in turn."""
        return TensorSpec((self.channels and self.channels * AFFINE_FIELDS,), "float32") if self.recomputes else None

    @property
    def gradient(self) -> TensorSpec:
        """The backward kernel's outputs `grad_weight` and `grad_bias`."""
        return per_channel(self.x, self.weight.dtype if self.weight else "float32")


def per_channel(x: TensorSpec, dtype: str = "float32") -> TensorSpec:
    return TensorSpec((x.shape[1],), dtype)


def like_activations(x: TensorSpec) -> TensorSpec:
    """The layout of the results: channels-last if the strides are in that order, and otherwise contiguous."""
    if x.strides is None or x.ndim not in (4, 5) or x.shape[1] == 1:
        return x.packed()
    outward = [axis for axis in (1, *range(x.ndim - 1, 1, -1), 0) if x.shape[axis] > 1]
    nested = all(0 < x.strides[a] * x.shape[a] <= x.strides[b] for a, b in pairwise(outward))
    return x.channels_last() if nested else x.packed()


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    """Every large tensor takes the layout of the results; one that has another is copied."""
    return dict.fromkeys(_ACTIVATIONS, Problem.of(workload.fixed()).x)


def varied(workload: Workload) -> Workload | None:
    """The batch varies. The plane does not, since a model with fixed shapes has several for one count of channels."""
    x, large = workload.tensors.get("x") or workload["input"], workload.present.keys() & _ACTIVATIONS
    batch = x.shape[0]
    if x.strides != like_activations(x).strides or (1 << (batch - 1).bit_length()) * (x.numel // batch) > MOST_VARYING:
        return None
    pitches = ((spec.element_strides[0], spec.extent) for spec in map(workload.present.__getitem__, large))
    if any(0 < pitch * batch < extent for pitch, extent in pitches):  # the batch is not outermost
        return None
    return replace(workload, dynamic={name: {0: "batch"} for name in sorted(large)})


def supported(workload: Workload) -> bool:
    return all(spec.dtype in FLOATS for spec in workload.present.values())


def cost(workload: Workload) -> tuple[int, int, int]:
    """The least bytes to move, the flops, and the bytes if the second pass reads its operands again."""
    problem = Problem.of(workload.fixed())
    tensors = problem.operand_count + problem.adds_residual + problem.result_count
    read_twice = problem.operand_count if problem.training else 0
    flops = (8 if problem.backward else 5) * problem.x.numel
    return tensors * problem.x.nbytes, flops, (tensors + read_twice) * problem.x.nbytes
