"""Fake quantization: per tensor and per channel, with a scale and zero point that are fixed or learned.

An op's body is its reference: the plain PyTorch that every kernel is checked against. The rest lies here:

    cuda/, cpu/     the kernels, a file for each strategy. Start with cuda/flat.py
    formulas.py     one element's arithmetic, which all kernels share
    signatures.py   how one prim_func serves fixed sizes and any size
    problem.py      a workload's sizes and flags, and its outputs
    arguments.py    validation and manifest rows
    reference.py    PyTorch's side: the baselines, and the inputs and tolerances of the check
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import ArgumentError

from . import arguments, cpu, cuda, reference
from .problem import cost, dense, gradient_of, like_input, mask_of, memory_order

_ELEMENTWISE = (*cuda.ELEMENTWISE, *cpu.TEMPLATES)
_CHECKING_ZERO_POINTS = (*cuda.ELEMENTWISE, *cpu.CHECKING_ZERO_POINTS)
_REDUCING = (*cuda.REDUCING, *cpu.TEMPLATES)
_Options = dict[str, Any]
_OPTIONS: _Options = {
    "zeros_if_empty": True,
    "autocast": "keep",
    "tolerance": 0,
    "inputs": reference.INPUTS,
    "cost": cost,
    "pure_backward": True,
}

# The fixed ops save a mask of the elements that were not clamped, for the one backward op that they share.

_MASKED_BACKWARD: _Options = _OPTIONS | {"inputs": reference.random_mask}


def _second_gradient(grad_grad_input: Tensor, mask: Tensor, order: list[int] | None) -> dict[str, Tensor]:
    return {"grad_out": fake_quantize_backward(grad_grad_input, mask, order)}


@autotune.op(
    *_ELEMENTWISE,
    **_MASKED_BACKWARD,
    outputs={"grad_input": lambda grad_out, order: dense(grad_out, order)},
    validate=arguments.check_masked_backward,
    baseline=reference.masked_backward,
    baseline_inputs=reference.saved_mask,
    backward=_second_gradient,
    rows=arguments.masked_backward_rows,
)
def fake_quantize_backward(grad_out: Tensor, mask: Tensor, order: list[int] | None = None) -> Tensor:
    """`grad_out` times the bits of `mask`, which run through its dimensions in `order`, outermost first."""
    return grad_out * reference.unpacked(mask, grad_out.shape, order)


def _gradient(
    grad_out: Tensor, mask: Tensor, shapes: dict[str, torch.Size], strides: dict[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    return {"input": fake_quantize_backward(grad_out, mask, memory_order(shapes["input"], strides["input"]))}


_FIXED: _Options = _OPTIONS | {
    "outputs": {"out": like_input, "mask": mask_of},
    "hidden": ["mask"],
    "backward": _gradient,
}
_WITH_NUMBERS: _Options = _FIXED | {"scalars": ["scale", "zero_point"], "autocast": "reference"}


def _refuse_gradients(scale: object, zero_point: object) -> None:
    if (getattr(scale, "requires_grad", False) or getattr(zero_point, "requires_grad", False)) and (
        torch.is_grad_enabled()
    ):
        raise ArgumentError("a fixed scale or zero_point has no gradient: detach it, or use the learnable op")


@autotune.op(
    *_ELEMENTWISE,
    **_FIXED,
    validate=arguments.check_per_tensor,
    baseline=reference.tensor_qparams,
    rows=arguments.tensor_qparams_rows,
    route=_refuse_gradients,
)
def fake_quantize_per_tensor_affine_tensor_qparams(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int
) -> Any:
    """Serves `fake_quantize_per_tensor_affine` when its scale and zero point are tensors."""
    out, mask = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        input, scale.float(), zero_point.int(), input.new_ones(1, dtype=torch.int64), quant_min, quant_max
    )
    return out, reference.packed(mask, input)


def _route_per_tensor(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int, quant_min: int, quant_max: int
) -> tuple[Callable[..., Tensor], dict[str, object]] | None:
    """The zero point is checked here: under `validate`, each new value would take dispatch's slow path."""
    if not isinstance(zero_point, Tensor):
        try:
            fits = quant_min > quant_max or (quant_min <= zero_point <= quant_max and zero_point % 1 == 0)
        except TypeError:  # dispatch names the argument
            return None
        if not fits:
            raise ArgumentError(f"zero_point must be an integer from {quant_min} to {quant_max}, not {zero_point}")
        if not isinstance(scale, Tensor):
            return None
        zero_point = scale.new_full((), zero_point, dtype=torch.int32)
    elif isinstance(scale, int | float):
        scale = zero_point.new_full((), scale, dtype=torch.float32)
    given = {"input": input, "scale": scale, "zero_point": zero_point, "quant_min": quant_min, "quant_max": quant_max}
    return fake_quantize_per_tensor_affine_tensor_qparams, given


@autotune.op(
    *_ELEMENTWISE,
    **_WITH_NUMBERS,
    validate=arguments.check_range,
    baseline=reference.per_tensor,
    rows=arguments.per_tensor_rows,
    route=_route_per_tensor,
)
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int
) -> Any:
    """`torch.fake_quantize_per_tensor_affine`, on tuned kernels. `scale` and `zero_point` may also be tensors."""
    rest = (scale, zero_point, quant_min, quant_max)
    _, mask = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(input, *rest)
    # Autocast has a rule for the public function alone.
    return torch.fake_quantize_per_tensor_affine(input, *rest), reference.packed(mask, input)


@autotune.op(
    *_CHECKING_ZERO_POINTS,
    **_FIXED,
    validate=arguments.check_per_channel,
    baseline=reference.per_channel,
    rows=arguments.per_channel_rows,
    route=_refuse_gradients,
)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    """`torch.fake_quantize_per_channel_affine`, on tuned kernels."""
    out, mask = torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
        input, scale.float(), zero_point, axis, quant_min, quant_max
    )
    return out, reference.packed(mask, input)


# The learnable ops save no mask: their backward ops need the input anyway, and compute its level again.

_DIFFERENTIATED = ("input", "scale", "zero_point")
_LEARNABLE: _Options = _OPTIONS | {
    "scalars": ["grad_factor"],
    "outputs": {"out": like_input},
    "validate": arguments.check_learnable,
}
_LEARNABLE_BACKWARD: _Options = _OPTIONS | {
    "scalars": ["grad_factor"],
    "outputs": {
        "grad_input": like_input,
        "grad_scale": lambda scale: gradient_of(scale),
        "grad_zero_point": lambda zero_point: gradient_of(zero_point),
    },
    "validate": arguments.check_learnable_backward,
    "tolerance": reference.sums_tolerance,
    "inputs": reference.GRADIENT_INPUTS,
}


@autotune.op(*_REDUCING, **_LEARNABLE_BACKWARD, rows=arguments.learnable_per_tensor_backward_rows)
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
    return reference.learnable_backward(grad_out, input, scale, zero_point, quant_min, quant_max, grad_factor)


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


@autotune.op(*_ELEMENTWISE, **_LEARNABLE, backward=_per_tensor_gradients, rows=arguments.learnable_per_tensor_rows)
def fake_quantize_learnable_per_tensor_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Tensor:
    """`torch._fake_quantize_learnable_per_tensor_affine`, on tuned kernels."""
    return reference.learnable(input, scale, zero_point, quant_min, quant_max, grad_factor)


@autotune.op(*_REDUCING, **_LEARNABLE_BACKWARD, rows=arguments.learnable_per_channel_backward_rows)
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
    return reference.learnable_backward(grad_out, input, scale, zero_point, quant_min, quant_max, grad_factor, axis)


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


@autotune.op(*_ELEMENTWISE, **_LEARNABLE, backward=_per_channel_gradients, rows=arguments.learnable_per_channel_rows)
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
    return reference.learnable(input, scale, zero_point, quant_min, quant_max, grad_factor, axis)
