"""The ops whose scale and zero point are learned, and the backward op of each."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import autotune

from . import arguments, baselines, checking, rows
from .problem import gradient_of, like_input
from .templates import ELEMENTWISE, OPTIONS, REDUCING

_DIFFERENTIATED = ("input", "scale", "zero_point")
_FORWARD: dict[str, Any] = OPTIONS | {
    "scalars": ["grad_factor"],
    "outputs": {"out": like_input},
    "validate": arguments.check_learnable,
}
_BACKWARD: dict[str, Any] = OPTIONS | {
    "scalars": ["grad_factor"],
    "outputs": {
        "grad_input": like_input,
        "grad_scale": lambda scale: gradient_of(scale),
        "grad_zero_point": lambda zero_point: gradient_of(zero_point),
    },
    "validate": arguments.check_learnable_backward,
    "tolerance": checking.sums_tolerance,
    "inputs": checking.GRADIENT_INPUTS,
}


@autotune.op(*REDUCING, **_BACKWARD, rows=rows.learnable_per_tensor_backward)
def fake_quantize_learnable_per_tensor_affine_backward(
    grad_out: Tensor,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the scale and the zero point."""
    return baselines.learnable_backward(grad_out, input, scale, zero_point, quant_min, quant_max, grad_factor)


def _per_tensor_gradients(
    grad_out: Tensor,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
) -> dict[str, Tensor]:
    gradients = fake_quantize_learnable_per_tensor_affine_backward(
        grad_out, input, scale, zero_point, quant_min, quant_max, grad_factor
    )
    return dict(zip(_DIFFERENTIATED, gradients, strict=True))


@autotune.op(*ELEMENTWISE, **_FORWARD, backward=_per_tensor_gradients, rows=rows.learnable_per_tensor)
def fake_quantize_learnable_per_tensor_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Tensor:
    """`torch._fake_quantize_learnable_per_tensor_affine`, on tuned kernels."""
    return baselines.learnable(input, scale, zero_point, quant_min, quant_max, grad_factor)


@autotune.op(*REDUCING, **_BACKWARD, rows=rows.learnable_per_channel_backward)
def fake_quantize_learnable_per_channel_affine_backward(
    grad_out: Tensor,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, and of each channel's scale and zero point."""
    return baselines.learnable_backward(grad_out, input, scale, zero_point, quant_min, quant_max, grad_factor, axis)


def _per_channel_gradients(
    grad_out: Tensor,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
) -> dict[str, Tensor]:
    gradients = fake_quantize_learnable_per_channel_affine_backward(
        grad_out, input, scale, zero_point, axis, quant_min, quant_max, grad_factor
    )
    return dict(zip(_DIFFERENTIATED, gradients, strict=True))


@autotune.op(*ELEMENTWISE, **_FORWARD, backward=_per_channel_gradients, rows=rows.learnable_per_channel)
def fake_quantize_learnable_per_channel_affine(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Tensor:
    """`torch._fake_quantize_learnable_per_channel_affine`, on tuned kernels."""
    return baselines.learnable(input, scale, zero_point, quant_min, quant_max, grad_factor, axis)
