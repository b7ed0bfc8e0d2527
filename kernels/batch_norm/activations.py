"""The activations of `batch_norm_activation`, as PyTorch computes them. curves.py has them for the kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

CLAMP_PASSES_AT_BOUNDS = torch.__version__ < "2.14"
"""Whether `clamp` has a gradient at exactly 0 and 6. ReLU6 has none, and a zeroed batch norm sits there."""


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    in_place: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # from that of the result, and the argument; it has a derivative
    kinks: tuple[float, ...] = ()  # where the slope jumps


def _clamp_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.where((x >= 0) & (x <= 6) if CLAMP_PASSES_AT_BOUNDS else (x > 0) & (x < 6), 0)


def _silu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # PyTorch's op has no derivative
        return aten.silu_backward(grad, x)
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _gelu(approximate: str) -> Activation:
    function = partial(F.gelu, approximate=approximate)
    return Activation(function, function, lambda grad, x: aten.gelu_backward(grad, x, approximate=approximate))


ACTIVATIONS = {
    "relu6": Activation(
        F.relu6, partial(F.relu6, inplace=True), lambda grad, x: aten.hardtanh_backward(grad, x, 0, 6), (0, 6)
    ),
    "clamp6": Activation(lambda x: x.clamp(0, 6), lambda x: x.clamp_(0, 6), _clamp_gradient, (0, 6)),
    "silu": Activation(F.silu, partial(F.silu, inplace=True), _silu_gradient),
    "hardswish": Activation(F.hardswish, partial(F.hardswish, inplace=True), aten.hardswish_backward, (-3, 3)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
}
