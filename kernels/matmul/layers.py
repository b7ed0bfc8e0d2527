"""PyTorch's linear layer, on tuned kernels."""

import torch
from torch import Tensor

from autotune import Layer, register_function, register_layer
from autotune.watching import is_left_to_torch, is_watched

from ..pieces.modules import weight_and_bias
from .definition import addmm, linear, mm

__all__ = ["Linear"]

register_function(torch.nn.functional.linear, linear)
register_function(torch.addmm, addmm)
register_function(torch.mm, mm)


@register_layer
class Linear(Layer, torch.nn.Linear, replaces=torch.nn.Linear, stands_for=["linear"]):
    """`torch.nn.Linear`, on tuned kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if Linear.is_monkeypatched():
                return torch.nn.Linear.forward(self, input)
            if is_left_to_torch(linear.nowait, input):
                return torch.nn.functional.linear(input, *weight_and_bias(self))
            if not (is_watched() or getattr(input, "is_nested", False)):
                weight, bias = weight_and_bias(self)
                return linear.nowait(input, weight, bias)
        return torch.nn.functional.linear(input, self.weight, self.bias)
