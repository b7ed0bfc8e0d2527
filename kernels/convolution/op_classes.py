"""Convolution under TileOPs' name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .definition import conv2d


@dataclass
class Conv2dFwdOp:
    """`tune=True` tunes each workload that has no winner when it is first called."""

    stride: int | Sequence[int] = 1
    padding: int | Sequence[int] | str = 0
    dilation: int | Sequence[int] = 1
    groups: int = 1
    tune: bool = False

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        op = conv2d.tuning if self.tune else conv2d
        return op(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
