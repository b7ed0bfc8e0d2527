"""Batch norm under TileOPs' names."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .definition import batch_norm, batch_norm_backward


@dataclass
class BatchNormFwdOp:
    """`tune=True` tunes each workload that has no winner when it is first called."""

    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    tune: bool = False

    def __call__(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        op = batch_norm.tuning if self.tune else batch_norm
        return op(x, running_mean, running_var, weight, bias, self.training, self.momentum, self.eps)


@dataclass
class BatchNormBwdOp:
    """The gradients of the input, weight and bias of a training-mode batch norm."""

    tune: bool = False

    def __call__(
        self, grad_out: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, rstd: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        op = batch_norm_backward.tuning if self.tune else batch_norm_backward
        return op(grad_out, x, weight, mean, rstd)
