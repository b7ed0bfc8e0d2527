"""PyTorch's batch-norm layers, on tuned kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Proxy

from .definition import batch_norm


class _TunedBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """Holds no state of its own, so that a PyTorch layer becomes one of these by a change of class."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if isinstance(input, Proxy):
                return _record_as_leaf(self, input)
            if not torch.jit.is_tracing():
                mean, variance, training, momentum = self._begin_batch(input)
                return batch_norm(input, mean, variance, self.weight, self.bias, training, momentum, self.eps)
        # A TorchScript program runs without Python, so it cannot call the kernels.
        mean, variance, training, momentum = self._begin_batch(input)
        return torch.nn.functional.batch_norm(
            input, mean, variance, self.weight, self.bias, training, momentum, self.eps
        )

    def _begin_batch(self, input: Tensor) -> tuple[Tensor | None, Tensor | None, bool, float]:
        """Counts the batch. Gives the running mean and variance, whether to use the batch's own, and its weight."""
        self._check_input_dim(input)
        if not self.training:
            mean, variance = self.running_mean, self.running_var
            return mean, variance, mean is None and variance is None, 0.0
        if not self.track_running_stats:
            return None, None, True, 0.0
        count = self.num_batches_tracked
        if count is not None:
            count.add_(1)
        momentum = 0.0
        if self.momentum is not None:
            momentum = float(self.momentum)
        elif count is not None:
            momentum = 1.0 / float(count)
        return self.running_mean, self.running_var, True, momentum


def _record_as_leaf(layer: torch.nn.Module, input: Proxy) -> Tensor:
    """torch.fx keeps only PyTorch's own layers whole, and cannot trace the inside of this one."""
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(layer), (input,), {})  # type: ignore[attr-defined, return-value]


class BatchNorm1d(_TunedBatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, on tuned kernels."""


class BatchNorm2d(_TunedBatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, on tuned kernels."""


class BatchNorm3d(_TunedBatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, on tuned kernels."""


LAYERS = {torch.nn.BatchNorm1d: BatchNorm1d, torch.nn.BatchNorm2d: BatchNorm2d, torch.nn.BatchNorm3d: BatchNorm3d}
