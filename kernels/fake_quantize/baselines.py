"""What PyTorch runs in place of our ops. Tensors are converted only where it would refuse them as they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .masks import unpacked

Gradients = tuple[Tensor, Tensor, Tensor]


def as_float(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def as_int(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.int32 else tensor.int()


def per_tensor(input: Tensor, scale: float, zero_point: int, quant_min: int, quant_max: int) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)


def tensor_qparams(input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(input, as_float(scale), as_int(zero_point), quant_min, quant_max)


def per_channel(input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int) -> Tensor:
    return torch.fake_quantize_per_channel_affine(input, as_float(scale), zero_point, axis, quant_min, quant_max)


def saved_mask(grad_out: Tensor, mask: Tensor, order: Sequence[int] | None) -> dict[str, Tensor]:
    """As PyTorch's forward pass leaves it."""
    return {"mask": unpacked(mask, grad_out.shape, order)}


def masked_backward(grad_out: Tensor, mask: Tensor, order: Sequence[int] | None) -> Tensor:
    return grad_out * (mask if mask.dtype is torch.bool else unpacked(mask, grad_out.shape, order))


def learnable(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
    axis: int | None = None,
) -> Tensor:
    """PyTorch's backward pass fails on float16, and for each channel of a vector."""
    rest = (quant_min, quant_max, grad_factor)
    if input.dtype is torch.float16 and (input.requires_grad or scale.requires_grad or zero_point.requires_grad):
        return learnable(input.float(), scale, zero_point, *rest, axis).half()
    if axis is None:
        return torch._fake_quantize_learnable_per_tensor_affine(input, as_float(scale), as_float(zero_point), *rest)
    if input.ndim == 1:
        return learnable(input[None], scale, zero_point, *rest, 1)[0]
    return torch._fake_quantize_learnable_per_channel_affine(input, as_float(scale), as_float(zero_point), axis, *rest)


def learnable_backward(
    grad_out: Tensor,
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
    axis: int | None = None,
) -> Gradients:
    rest = (quant_min, quant_max, grad_factor)
    if axis is not None and input.ndim == 1:
        grad_input, *sums = learnable_backward(grad_out[None], input[None], scale, zero_point, *rest, 1)
        return grad_input[0], sums[0], sums[1]
    floats = [as_float(tensor) for tensor in (grad_out, input, scale, zero_point)]
    gradients: Any = (
        torch.ops.aten._fake_quantize_learnable_per_tensor_affine_backward.default(*floats, *rest)
        if axis is None
        else torch.ops.aten._fake_quantize_learnable_per_channel_affine_backward.default(*floats, axis, *rest)
    )
    return _like(gradients[0], input), _like(gradients[1], scale), _like(gradients[2], zero_point)


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient.to(tensor.dtype) if gradient.dtype is not tensor.dtype and tensor.is_floating_point() else gradient
