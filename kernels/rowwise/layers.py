"""PyTorch's layer norm and RMS norm, on tuned kernels."""

import torch
from torch import Tensor

from autotune import Layer, register_function, register_layer
from autotune.watching import is_watched

from ..pieces.modules import weight_and_bias, weight_of
from .definition import layer_norm, rms_norm
from .reference import default_eps

__all__ = ["LayerNorm", "RMSNorm"]

register_function(torch.nn.functional.layer_norm, layer_norm)
register_function(torch.nn.functional.rms_norm, rms_norm)


@register_layer
class LayerNorm(Layer, torch.nn.LayerNorm, replaces=torch.nn.LayerNorm, stands_for=["layer_norm"]):
    """`torch.nn.LayerNorm`, on tuned kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if LayerNorm.is_monkeypatched():
                return torch.nn.LayerNorm.forward(self, input)
            if not (is_watched() or getattr(input, "is_nested", False)):
                weight, bias = weight_and_bias(self)
                return layer_norm.nowait(input, self.normalized_shape, weight, bias, self.eps)
        return torch.nn.functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@register_layer
class RMSNorm(Layer, torch.nn.RMSNorm, replaces=torch.nn.RMSNorm, stands_for=["rms_norm"]):
    """`torch.nn.RMSNorm`, on tuned kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if RMSNorm.is_monkeypatched():
                return torch.nn.RMSNorm.forward(self, x)
            if not (is_watched() or getattr(x, "is_nested", False)):
                eps = default_eps(x.dtype) if self.eps is None else self.eps  # the op would take longer to find it
                return rms_norm.nowait(x, self.normalized_shape, weight_of(self), eps)
        return torch.nn.functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)
