"""The ops whose scale and zero point are given. They save a mask for the one backward op that they share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import autotune
from autotune import ArgumentError

from . import arguments, baselines, checking, rows
from .masks import packed, unpacked
from .problem import dense, like_input, mask_of, memory_order
from .templates import CHECKING_ZERO_POINTS, ELEMENTWISE, OPTIONS

_BACKWARD: dict[str, Any] = OPTIONS | {"inputs": checking.random_mask}


def _second_gradient(grad_grad_input: Tensor, mask: Tensor, order: list[int] | None) -> dict[str, Tensor]:
    return {"grad_out": fake_quantize_backward(grad_grad_input, mask, order)}


@autotune.op(
    *ELEMENTWISE,
    **_BACKWARD,
    outputs={"grad_input": lambda grad_out, order: dense(grad_out, order)},
    validate=arguments.check_masked_backward,
    baseline=baselines.masked_backward,
    baseline_inputs=baselines.saved_mask,
    backward=_second_gradient,
    rows=rows.masked_backward,
)
def fake_quantize_backward(grad_out: Tensor, mask: Tensor, order: list[int] | None = None) -> Tensor:
    """`grad_out` times the bits of `mask`, which run through its dimensions in `order`, outermost first."""
    return grad_out * unpacked(mask, grad_out.shape, order)


def _gradient(grad_out: Tensor, mask: Tensor, shapes: dict[str, Any], strides: dict[str, Any]) -> dict[str, Tensor]:
    return {"input": fake_quantize_backward(grad_out, mask, memory_order(shapes["input"], strides["input"]))}


_FORWARD: dict[str, Any] = OPTIONS | {
    "outputs": {"out": like_input, "mask": mask_of},
    "hidden": ["mask"],
    "backward": _gradient,
}
_WITH_NUMBERS: dict[str, Any] = _FORWARD | {"scalars": ["scale", "zero_point"], "autocast": "reference"}


def _refuse_gradients(scale: Any, zero_point: Any) -> None:
    if (getattr(scale, "requires_grad", False) or getattr(zero_point, "requires_grad", False)) and (
        torch.is_grad_enabled()
    ):
        raise ArgumentError("a fixed scale or zero_point has no gradient: detach it, or use the learnable op")


@autotune.op(
    *ELEMENTWISE,
    **_FORWARD,
    validate=arguments.check_per_tensor,
    baseline=baselines.tensor_qparams,
    rows=rows.tensor_qparams,
    route=_refuse_gradients,
)
def fake_quantize_per_tensor_affine_tensor_qparams(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int
) -> Any:
    """Serves `fake_quantize_per_tensor_affine` when its scale and zero point are tensors."""
    out, mask = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        input, scale.float(), zero_point.int(), input.new_ones(1, dtype=torch.int64), quant_min, quant_max
    )
    return out, packed(mask, input)


def _route_per_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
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
    *ELEMENTWISE,
    **_WITH_NUMBERS,
    validate=arguments.check_range,
    baseline=baselines.per_tensor,
    rows=rows.per_tensor,
    route=_route_per_tensor,
)
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int
) -> Any:
    """`torch.fake_quantize_per_tensor_affine`, on tuned kernels. `scale` and `zero_point` may also be tensors."""
    rest = (scale, zero_point, quant_min, quant_max)
    _, mask = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(input, *rest)
    # Autocast has a rule for the public function alone.
    return torch.fake_quantize_per_tensor_affine(input, *rest), packed(mask, input)


@autotune.op(
    *CHECKING_ZERO_POINTS,
    **_FORWARD,
    validate=arguments.check_per_channel,
    baseline=baselines.per_channel,
    rows=rows.per_channel,
    route=_refuse_gradients,
)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    """`torch.fake_quantize_per_channel_affine`, on tuned kernels."""
    out, mask = torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
        input, scale.float(), zero_point, axis, quant_min, quant_max
    )
    return out, packed(mask, input)
