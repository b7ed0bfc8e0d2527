"""The three ops in PyTorch, each as the one call that its autograd makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.core.workload import channels_last_strides, contiguous_strides

from .geometry import borders, either_suggests_channels_last, pair


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _steered(first: Tensor, second: Tensor, channels_last: bool | None) -> tuple[Tensor, Tensor, bool]:
    """The operands with strides from which PyTorch chooses this layout. Those that are in it already are not copied."""
    suggested = either_suggests_channels_last(first, second)
    if channels_last is None or channels_last == suggested:
        return first, second, suggested
    strides = channels_last_strides if channels_last else contiguous_strides
    first, second = (
        each.contiguous(memory_format=memory_format(channels_last)).as_strided(each.shape, strides(each.shape))
        for each in (first, second)
    )
    return first, second, channels_last


def _stand_in(like: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
    """For the operand whose gradient is taken. It is never touched, whereas PyTorch would copy an expanded one."""
    return torch.empty(size, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last))


def _evened(input: Tensor, sides: Sequence[int]) -> Tensor:
    """With the padding that only its bottom and right have."""
    if sides[:2] == sides[2:]:
        return input
    return torch.nn.functional.pad(input, (0, sides[3] - sides[1], 0, sides[2] - sides[0]))


def _gradient(index: int, tensors: Sequence[Tensor], stride: Any, sides: Any, dilation: Any, groups: int) -> Tensor:
    options = (pair(stride), sides[:2], pair(dilation), False, (0, 0), groups, (index == 0, index == 1, False))
    return torch.ops.aten.convolution_backward.default(*tensors, None, *options)[index]


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool | None,
) -> Tensor:
    if channels_last is not None:
        input, weight, _ = _steered(input, weight, channels_last)
    if isinstance(padding, list | tuple) and len(padding) == 4:
        input, padding = _evened(input, padding), padding[:2]
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def input_gradient(
    grad_out: Tensor,
    weight: Tensor,
    input_size: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool | None,
) -> Tensor:
    grad_out, weight, channels_last = _steered(grad_out, weight, channels_last)
    (batch, channels, height, width), sides = input_size, borders(padding, weight.shape, dilation)
    padded = (batch, channels, height + sides[2] - sides[0], width + sides[3] - sides[1])
    tensors = (grad_out, _stand_in(grad_out, padded, channels_last), weight)
    gradient = _gradient(0, tensors, stride, sides, dilation, groups)
    return gradient if sides[:2] == sides[2:] else gradient[:, :, :height, :width]


def weight_gradient(
    grad_out: Tensor,
    input: Tensor,
    weight_size: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool | None,
) -> Tensor:
    grad_out, input, channels_last = _steered(grad_out, input, channels_last)
    sides = borders(padding, weight_size, dilation)
    tensors = (grad_out, _evened(input, sides), _stand_in(grad_out, weight_size, channels_last))
    return _gradient(1, tensors, stride, sides, dilation, groups)
