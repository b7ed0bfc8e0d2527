"""The parts of the ops' references, in PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .problem import padding_row

EPS = torch.finfo(torch.float32).eps
MODE_NUMBERS = {"sum": 0, "mean": 1, "max": 2}


def observed(weight: Tensor, quant_max: int, eps: float) -> tuple[Tensor, Tensor]:
    """Each row's scale and zero point, as an observer with float qparams and no memory finds them."""
    low, high = torch.aminmax(weight.detach(), dim=1)
    step = (high - low) / float(quant_max)
    scale = step.where(step > eps, 1.0)
    return scale, -low / scale


def fake_quantized(weight: Tensor, scale: Any, zero_point: Any, quant_max: int | None, eps: float) -> Tensor:
    if quant_max is None:
        return weight
    if scale is None:
        scale, zero_point = observed(weight, quant_max, eps)
    return torch.fake_quantize_per_channel_affine(weight, scale, zero_point, 0, 0, quant_max)


def bag_starts(input: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return torch.arange(input.shape[0], dtype=input.dtype, device=input.device) * input.shape[1]
    return offsets.to(input.dtype).contiguous()


def membership(input: Tensor, starts: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """The bag of each lookup, and how many lookups of each bag are not padding."""
    positions = torch.arange(input.numel(), dtype=starts.dtype, device=input.device)
    bag_of = (torch.searchsorted(starts, positions, right=True) - 1).to(input.dtype)
    sizes = torch.zeros_like(starts).index_add_(0, bag_of, (input.flatten() != padding).to(starts.dtype))
    return bag_of.view(input.shape), sizes


def pooled(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The bags, `membership`, and in max mode the row behind each element: -1 in an empty bag."""
    starts, padding = bag_starts(input, offsets), padding_row(padding_idx, weight.shape[0])
    factors = None if per_sample_weights is None else per_sample_weights.flatten()
    # The last offset starts one more bag, of the lookups that belong to none. Their indices may be anything.
    indices, closed = input.flatten(), include_last_offset and offsets is not None
    if closed:
        indices = indices.where(torch.arange(len(indices), device=input.device) < starts[-1], 0)
    out, _, _, argmax = torch.ops.aten._embedding_bag(
        weight, indices, starts, False, MODE_NUMBERS[mode], False, factors, False, padding
    )
    bag_of, sizes = membership(input, starts, padding)
    bags = starts.shape[0] - closed
    winners = argmax.masked_fill(sizes[:, None] == 0, -1)[:bags] if mode == "max" else None
    return out[:bags], bag_of, sizes[:bags], winners


def with_spare_bag(by_bag: Tensor, value: int = 0) -> Tensor:
    """One more row, for the lookups past the last offset."""
    return torch.cat([by_bag, by_bag.new_full((1, *by_bag.shape[1:]), value)])


def shares(grad_out: Tensor, input: Tensor, bag_of: Tensor, padding: int) -> Tensor:
    """For each lookup, the gradient of its bag; zeros if it is padding or has no bag."""
    return with_spare_bag(grad_out)[bag_of.flatten()].masked_fill(input.reshape(-1, 1) == padding, 0)


def scaled_shares(
    grad_out: Tensor, input: Tensor, bag_of: Tensor, sizes: Tensor, factors: Tensor | None, mode: str, padding: int
) -> Tensor:
    """The gradient of each looked-up row, in sum or mean mode."""
    values = shares(grad_out / sizes.clamp(min=1)[:, None] if mode == "mean" else grad_out, input, bag_of, padding)
    return values if factors is None else values * factors.reshape(-1, 1)
