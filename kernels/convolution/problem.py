"""A convolution or one of its gradients, as kernels see it. All sizes are those of the forward pass.

The input's gradient is a convolution too: of `grad_out`, spread out by the stride, with the taps reversed. So one
`prim_func` serves both it and the forward pass, and calls its images `source` and `result`. Parameters with other names
than the op's get the op's remaining tensors in order.
"""

from __future__ import annotations

from dataclasses import dataclass

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS
from .geometry import Pair, out_size, suggests_channels_last


@dataclass(frozen=True)
class Problem:
    """Output row `y` and tap `r` read input row `y * stride[0] + r * dilation[0] - padding[0]`; columns likewise.

    Whatever lies outside the input is zero. The padding after the input may differ from `padding`, so take the output's
    size from `out_size`.
    """

    direction: str  # forward, input or weight
    dtype: str
    batch: int
    in_channels: int
    out_channels: int
    in_size: Pair
    out_size: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    channels_last: bool  # of the input, the output and their gradients
    weight_channels_last: bool  # of the weight, or of its gradient
    has_bias: bool  # only ever in the forward pass
    tf32: bool  # whether float32 operands may be rounded for tensor cores
    deterministic: bool  # whether the order of sums must be fixed

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels and self.groups > 1

    def _spec(self, shape: tuple[int, ...], channels_last: bool) -> TensorSpec:
        packed = TensorSpec(shape, self.dtype)
        return packed.channels_last() if channels_last else packed

    # The tensors as kernels get them: dense and aligned. A gradient has the spec of what it is the gradient of.

    @property
    def input(self) -> TensorSpec:
        return self._spec((self.batch, self.in_channels, *self.in_size), self.channels_last)

    @property
    def weight(self) -> TensorSpec:
        return self._spec((self.out_channels, self.in_channels // self.groups, *self.kernel), self.weight_channels_last)

    @property
    def bias(self) -> TensorSpec | None:
        return TensorSpec((self.out_channels,), self.dtype) if self.has_bias else None

    @property
    def out(self) -> TensorSpec:
        return self._spec((self.batch, self.out_channels, *self.out_size), self.channels_last)

    @property
    def source(self) -> TensorSpec:
        """The images that the taps slide over."""
        return self.out if self.direction == "input" else self.input

    @property
    def result(self) -> TensorSpec:
        """The images with a pixel for each place of the taps. The weight's gradient reads them, as `grad_out`."""
        return self.input if self.direction == "input" else self.out

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """By the op's names for them, with its output last."""
        if self.direction == "input":
            return {"grad_out": self.out, "weight": self.weight, "grad_input": self.input}
        if self.direction == "weight":
            return {"grad_out": self.out, "input": self.input, "grad_weight": self.weight}
        bias = {"bias": self.bias} if self.bias else {}
        return {"input": self.input, "weight": self.weight, **bias, "out": self.out}


def sizes_of(workload: Workload) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the input and the weight. The op of a gradient has one of them as a static argument."""
    tensors, statics = workload.present, workload.statics
    input = tensors["input"].shape if "input" in tensors else statics["input_size"]
    return input, tensors["weight"].shape if "weight" in tensors else statics["weight_size"]


def problem_of(workload: Workload) -> Problem:
    tensors, statics = workload.present, workload.statics
    input, weight = sizes_of(workload)
    dtype, groups, given = next(iter(tensors.values())).dtype, statics["groups"], tensors.get("weight")
    return Problem(
        direction="forward" if "grad_out" not in tensors else "input" if given else "weight",
        dtype=dtype,
        batch=input[0],
        in_channels=input[1],
        out_channels=weight[0],
        in_size=(input[2], input[3]),
        out_size=out_size(input, weight, statics["stride"], statics["padding"], statics["dilation"]),
        kernel=(weight[2], weight[3]),
        stride=statics["stride"],
        padding=statics["padding"][:2],
        dilation=statics["dilation"],
        groups=groups,
        channels_last=statics["channels_last"],
        weight_channels_last=(
            suggests_channels_last(weight, given.element_strides) if given else statics["channels_last"]
        ),
        has_bias="bias" in tensors,
        tf32=statics["conv_tf32"] and can_use_tf32(workload),
        deterministic=statics.get("deterministic", False),
    )


def can_use_tf32(workload: Workload) -> bool:
    """A depthwise convolution has no use for tensor cores."""
    is_depthwise = sizes_of(workload)[0][1] == workload.statics["groups"] > 1
    return next(iter(workload.present.values())).dtype == "float32" and not is_depthwise


def supported(workload: Workload) -> bool:
    return all(spec.dtype in FLOATS for spec in workload.present.values())


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    return problem_of(workload).tensors
