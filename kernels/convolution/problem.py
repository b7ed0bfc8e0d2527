"""A convolution or one of its gradients, as kernels see it. All sizes are those of the forward pass."""

from __future__ import annotations

from dataclasses import dataclass

from autotune import TensorSpec
from autotune.workload import Workload

from ..sizes import FLOATS

Pair = tuple[int, int]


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
    bias: bool  # only ever in the forward pass
    tf32: bool  # whether float32 operands may be rounded for tensor cores
    deterministic: bool  # whether the order of sums must be fixed

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels and self.groups > 1

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """The kernel's parameters, with its output last. Each is dense and aligned."""

        def spec(shape: tuple[int, ...], channels_last: bool) -> TensorSpec:
            packed = TensorSpec(shape, self.dtype)
            return packed.channels_last() if channels_last else packed

        input = spec((self.batch, self.in_channels, *self.in_size), self.channels_last)
        out = spec((self.batch, self.out_channels, *self.out_size), self.channels_last)
        weight = spec((self.out_channels, self.in_channels // self.groups, *self.kernel), self.weight_channels_last)
        if self.direction == "input":
            return {"grad_out": out, "weight": weight, "grad_input": input}
        if self.direction == "weight":
            return {"grad_out": out, "input": input, "grad_weight": weight}
        bias = {"bias": TensorSpec((self.out_channels,), self.dtype)} if self.bias else {}
        return {"input": input, "weight": weight, **bias, "out": out}


def _pair(value: int | tuple[int, ...]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _is_channels_last(spec: TensorSpec) -> bool:
    return spec.strides is not None and spec.strides[1] == 1


def problem_of(workload: Workload) -> Problem:
    tensors, statics = workload.present, workload.statics
    direction = "forward" if "grad_out" not in tensors else "input" if "weight" in tensors else "weight"
    stride, padding, dilation = (_pair(statics[name]) for name in ("stride", "padding", "dilation"))
    input = tensors["input"].shape if "input" in tensors else statics["input_size"]
    weight = tensors["weight"].shape if "weight" in tensors else statics["weight_size"]
    out = [
        (size + 2 * pad - spread * (taps - 1) - 1) // step + 1
        for size, pad, spread, taps, step in zip(input[2:], padding, dilation, weight[2:], stride, strict=True)
    ]
    last = any(_is_channels_last(spec) for spec in tensors.values() if spec.ndim == 4)
    return Problem(
        direction,
        next(iter(tensors.values())).dtype,
        input[0],
        input[1],
        weight[0],
        (input[2], input[3]),
        (out[0], out[1]),
        (weight[2], weight[3]),
        stride,
        padding,
        dilation,
        statics["groups"],
        last,
        _is_channels_last(tensors["weight"]) if "weight" in tensors else last,
        "bias" in tensors,
        statics["conv_tf32"],
        statics.get("deterministic", False),
    )


def supported(workload: Workload) -> bool:
    return all(spec.dtype in FLOATS for spec in workload.present.values())


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    return problem_of(workload).tensors
