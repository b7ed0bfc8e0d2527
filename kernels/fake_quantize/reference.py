"""PyTorch's side: its masks, what it runs in place of our ops, and the inputs and tolerances of the check.

Tensors are converted only where PyTorch would refuse them as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from autotune import Workload

from .problem import Problem, gradient_of, memory_order

Gradients = tuple[Tensor, Tensor, Tensor]
_RTOL = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_SUM_NOISE = 4e-6  # of a float32 sum, for each unit of the root of its terms' squares


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def packed(mask: Tensor, input: Tensor) -> Tensor:
    """PyTorch's mask of the elements that were not clamped has a byte for each. Ours has a bit."""
    order = memory_order(input.shape, input.stride())
    flags = (mask.permute(order) if order else mask).reshape(-1).to(torch.uint8)
    flags = torch.nn.functional.pad(flags, (0, -flags.numel() % 8))
    return (flags.view(flags.numel() // 8, 8) << _shifts(mask)).sum(1, dtype=torch.uint8)


def unpacked(mask: Tensor, shape: torch.Size, order: Sequence[int] | None) -> Tensor:
    flags = (mask[:, None] >> _shifts(mask)).bitwise_and_(1).view(-1)[: shape.numel()].bool()
    if order is None:
        return flags.view(shape)
    return flags.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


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
    gradients = (
        torch.ops.aten._fake_quantize_learnable_per_tensor_affine_backward.default(*floats, *rest)
        if axis is None
        else torch.ops.aten._fake_quantize_learnable_per_channel_affine_backward.default(*floats, axis, *rest)
    )
    return _like(gradients[0], input), _like(gradients[1], scale), _like(gradients[2], zero_point)


def _like(gradient: Tensor, tensor: Tensor) -> Tensor:
    return gradient.to(tensor.dtype) if gradient.dtype is not tensor.dtype and tensor.is_floating_point() else gradient


def sums_tolerance(workload: Workload, quant_min: int, quant_max: int) -> dict[str, tuple[float, float]]:
    """The input's gradient is exact. The others are sums that may cancel, and PyTorch adds in another order."""
    problem = Problem.of(workload)
    noise = _SUM_NOISE * (problem.outer * problem.inner) ** 0.5
    largest_term = {"scale": max(quant_max - quant_min, 1), "zero_point": 1}
    return {"grad_input": (0, 0)} | {
        f"grad_{name}": (_RTOL[gradient_of(workload[name]).dtype], noise * term) for name, term in largest_term.items()
    }


def _case(
    exact_ties: bool,
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    axis: int = 0,
) -> dict[str, Tensor | float]:
    """About a tenth of the elements clamp at each end, and a quarter of them lie halfway between two levels.

    With a power of two as the scale those are exact ties. Otherwise they show a product that is rounded differently.
    """
    draw = partial(torch.rand, scale.numel() if isinstance(scale, Tensor) else 1, device=input.device)
    scales = (-2 - 4 * draw()).floor().exp2() if exact_ties else 0.02 + 0.2 * draw()
    zeros = quant_min + (quant_max - quant_min) * draw()
    if not isinstance(zero_point, Tensor) or not zero_point.is_floating_point():
        zeros = zeros.round()
    elif exact_ties:
        zeros = (2 * zeros).round() / 2
    by_channel = [-1 if each == axis else 1 for each in range(input.ndim)]
    levels = input.float() * (0.4 * (quant_max - quant_min) + 1) + (quant_min + quant_max) / 2
    levels = torch.where(torch.rand_like(levels) < 0.25, levels.floor() + 0.5, levels)
    limit = torch.finfo(input.dtype).max
    values = levels.sub_(zeros.round().view(by_channel)).mul_(scales.view(by_channel)).clamp_(-limit, limit)
    if not isinstance(scale, Tensor):
        return {"input": values, "scale": float(scales), "zero_point": int(zeros)}
    return {"input": values, "scale": scales, "zero_point": zeros}


def _gradient_case(
    exact_ties: bool, input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, axis: int = 0
) -> dict[str, Tensor | float]:
    return _case(exact_ties, input, scale, zero_point, quant_min, quant_max, axis) | {"grad_factor": 0.75}


def random_mask(mask: Tensor) -> None:
    mask.random_(256)


INPUTS = {"typical": partial(_case, False), "ties": partial(_case, True)}
GRADIENT_INPUTS = {"typical": partial(_gradient_case, False), "ties": partial(_gradient_case, True)}
