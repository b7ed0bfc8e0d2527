"""Converts between PyTorch's mask of the elements that were not clamped, a byte for each, and ours, a bit for each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .problem import memory_order


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def packed(mask: Tensor, input: Tensor) -> Tensor:
    order = memory_order(input.shape, input.stride())
    flags = (mask.permute(order) if order else mask).reshape(-1).to(torch.uint8)
    flags = torch.nn.functional.pad(flags, (0, -flags.numel() % 8))
    return (flags.view(flags.numel() // 8, 8) << _shifts(mask)).sum(1, dtype=torch.uint8)


def unpacked(mask: Tensor, shape: torch.Size, order: Sequence[int] | None) -> Tensor:
    flags = (mask[:, None] >> _shifts(mask)).bitwise_and_(1).view(-1)[: shape.numel()].bool()
    if order is None:
        return flags.view(shape)
    return flags.view([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])
