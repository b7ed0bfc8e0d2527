"""The three ops in PyTorch, each as the one call that its autograd makes, and how kernels are checked against them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autotune import Workload

from ..pieces.sizes import TF32_TOLERANCE
from .geometry import Borders, Padding, Size, borders, either_suggests_channels_last, pair
from .problem import problem_of


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _laid_out(images: Tensor, channels_last: bool) -> Tensor:
    """With the layout's strides in dimensions of size 1 too, which `contiguous` leaves as they are."""
    _, c, h, w = images.shape
    strides = (h * w * c, 1, w * c, c) if channels_last else (c * h * w, h * w, w, 1)
    return images.contiguous(memory_format=memory_format(channels_last)).as_strided(images.shape, strides)


def _steered(first: Tensor, second: Tensor, channels_last: bool | None) -> tuple[Tensor, Tensor, bool]:
    """The operands with strides from which PyTorch chooses this layout. Those that are in it already are not copied."""
    suggested = either_suggests_channels_last(first, second)
    if channels_last is None or channels_last == suggested:
        return first, second, suggested
    return _laid_out(first, channels_last), _laid_out(second, channels_last), channels_last


def _stand_in(like: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
    """For the operand whose gradient is taken. It is never touched, whereas PyTorch would copy an expanded one."""
    return torch.empty(size, dtype=like.dtype, device=like.device, memory_format=memory_format(channels_last))


def _evened(input: Tensor, sides: Sequence[int]) -> Tensor:
    """With the padding that only its bottom and right have."""
    if sides[:2] == sides[2:]:
        return input
    return torch.nn.functional.pad(input, (0, sides[3] - sides[1], 0, sides[2] - sides[0]))


def _gradient(
    index: int, tensors: Sequence[Tensor], stride: Size, sides: Borders, dilation: Size, groups: int
) -> Tensor:
    options = (pair(stride), sides[:2], pair(dilation), False, (0, 0), groups, (index == 0, index == 1, False))
    return torch.ops.aten.convolution_backward.default(*tensors, None, *options)[index]


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Padding,
    dilation: Size,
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
    stride: Size,
    padding: Padding,
    dilation: Size,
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
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    channels_last: bool | None,
) -> Tensor:
    grad_out, input, channels_last = _steered(grad_out, input, channels_last)
    sides = borders(padding, weight_size, dilation)
    tensors = (grad_out, _evened(input, sides), _stand_in(grad_out, weight_size, channels_last))
    return _gradient(1, tensors, stride, sides, dilation, groups)


def tolerance(workload: Workload) -> tuple[float, float, float] | None:
    return TF32_TOLERANCE if problem_of(workload).tf32 else None


def small_gradient(grad_out: Tensor) -> dict[str, Tensor]:
    """A weight's gradient sums over every pixel of the batch, and terms of one sign would overflow float16."""
    pixels = grad_out.numel() // grad_out.shape[1]
    return {"grad_out": grad_out * min(1, 2**13 / max(pixels, 1))}


def cost(workload: Workload) -> tuple[int, int, int]:
    """Each of the three ops moves an input, an output and a weight, and does the same multiplications."""
    problem = problem_of(workload)
    size = sum(spec.nbytes for name, spec in problem.tensors.items() if name != "bias")
    outputs = problem.batch * problem.out_channels * math.prod(problem.out_size)
    return size, 2 * outputs * (problem.in_channels // problem.groups) * math.prod(problem.kernel), size
