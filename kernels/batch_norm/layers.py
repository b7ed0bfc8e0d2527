"""PyTorch's batch-norm layers, on tuned kernels, and what `patch(model, fuse=True)` fuses into them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune import Fusion, Layer, Step, register_function, register_fusion, register_layer
from autotune.watching import is_traced, is_watched

from ..pieces.modules import torch_forward, weight_and_bias
from .definition import batch_norm, batch_norm_activation, batch_norm_relu
from .reference import unversioned
from .steps import ADD, OTHER_ACTIVATIONS, RELU

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


class _TunedBatchNorm(Layer):
    _torch_forward = torch_forward(torch.nn.BatchNorm2d)  # all three have this one

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if self.is_monkeypatched():
                return super().forward(input)  # type: ignore[misc]
            if not is_watched():
                return batch_norm.nowait(input, *begin_batch(self, input))
            if not is_traced():
                return _with_unversioned_statistics(self)._torch_forward(input)
        return self._torch_forward(input)


def _with_unversioned_statistics(layer: Any) -> Any:
    twin = object.__new__(type(layer))
    statistics = {name: unversioned(buffer) for name, buffer in layer._buffers.items() if name.startswith("running_")}
    vars(twin).update(vars(layer), _buffers={**layer._buffers, **statistics})
    return twin


def begin_batch(layer: Any, input: Tensor, counts: bool = True) -> tuple[Any, ...]:
    """Gives the arguments of `batch_norm` that follow the input. If it `counts` the batch, that is as PyTorch does."""
    layer._check_input_dim(input)
    weight, bias = weight_and_bias(layer)
    try:  # `Module.__getattr__` would take up to a microsecond for each of these
        buffers = layer._buffers
        mean, variance, count = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except (KeyError, AttributeError):  # parametrizations keep them elsewhere
        mean, variance, count = layer.running_mean, layer.running_var, layer.num_batches_tracked
    if not layer.training:
        return mean, variance, weight, bias, mean is None and variance is None, 0.0, layer.eps
    if not layer.track_running_stats:
        return None, None, weight, bias, True, 0.0, layer.eps
    if count is not None and counts:
        count.add_(1)
    momentum = layer.momentum
    if momentum is None:
        momentum = 0.0 if count is None or not counts else 1.0 / float(count)
    return mean, variance, weight, bias, True, momentum, layer.eps


@register_layer
class BatchNorm1d(_TunedBatchNorm, torch.nn.BatchNorm1d, replaces=torch.nn.BatchNorm1d, stands_for=["batch_norm"]):
    """`torch.nn.BatchNorm1d`, on tuned kernels."""


@register_layer
class BatchNorm2d(_TunedBatchNorm, torch.nn.BatchNorm2d, replaces=torch.nn.BatchNorm2d, stands_for=["batch_norm"]):
    """`torch.nn.BatchNorm2d`, on tuned kernels."""


@register_layer
class BatchNorm3d(_TunedBatchNorm, torch.nn.BatchNorm3d, replaces=torch.nn.BatchNorm3d, stands_for=["batch_norm"]):
    """`torch.nn.BatchNorm3d`, on tuned kernels."""


def _run_with_relu(layer: torch.nn.Module, input: Tensor, residual: Tensor | None = None) -> Tensor:
    mean, variance, weight, bias, training, momentum, eps = begin_batch(layer, input)
    return batch_norm_relu.nowait(input, mean, variance, weight, bias, training, momentum, eps, residual)


def _run_with_activation(name: str, layer: torch.nn.Module, input: Tensor, residual: Tensor | None = None) -> Tensor:
    mean, variance, weight, bias, training, momentum, eps = begin_batch(layer, input)
    return batch_norm_activation.nowait(input, mean, variance, weight, bias, training, momentum, eps, name, residual)


def _adds_elementwise(layer: torch.nn.Module | None, input: Tensor, residual: Tensor) -> bool:
    """The kernel neither broadcasts nor promotes."""
    return (
        type(residual) is type(input)
        and residual.shape == input.shape
        and residual.dtype == input.dtype
        and residual.device == input.device
        and residual.layout == input.layout
    )


def _register(activation: Step, run: Callable[..., Tensor]) -> None:
    layers = (BatchNorm1d, BatchNorm2d, BatchNorm3d)
    register_fusion(Fusion(layers, (activation,), run))
    register_fusion(Fusion(layers, (ADD, activation), run, accepts=_adds_elementwise))


_register(RELU, _run_with_relu)
for _step in OTHER_ACTIVATIONS:
    _register(_step, partial(_run_with_activation, _step.name))


# The same, for a forward that calls `F.batch_norm` itself. These get its eight arguments, and then any residual.


def _call_with(name: str, *arguments: Any) -> Tensor:
    input, mean, variance, weight, bias, training, momentum, eps, *others = arguments
    residual = others[0] if others else None
    if name == "relu":
        return batch_norm_relu.nowait(input, mean, variance, weight, bias, training, momentum, eps, residual)
    return batch_norm_activation.nowait(input, mean, variance, weight, bias, training, momentum, eps, name, residual)


def _call_adds_elementwise(input: Tensor, *arguments: Any) -> bool:
    return _adds_elementwise(None, input, arguments[-1])


register_function(torch.nn.functional.batch_norm, batch_norm)
for _step in (RELU, *OTHER_ACTIVATIONS):
    _functions, _call = (torch.nn.functional.batch_norm,), partial(_call_with, _step.name)
    register_fusion(Fusion(_functions, (_step,), _call))
    register_fusion(Fusion(_functions, (ADD, _step), _call, accepts=_call_adds_elementwise))
