"""PyTorch's convolution layer, on tuned kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from autotune import Layer, register_function, register_layer
from autotune.watching import is_fx_tracing, is_watched

from ..pieces.modules import weight_and_bias
from .definition import conv2d
from .normalised import fusions

__all__ = ["Conv2d"]

register_function(torch.nn.functional.conv2d, conv2d)


@register_layer
class Conv2d(Layer, torch.nn.Conv2d, replaces=torch.nn.Conv2d, stands_for=["conv2d", "_conv_forward"]):
    """`torch.nn.Conv2d`, on tuned kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if Conv2d.is_monkeypatched() or "_conv_forward" in self.__dict__:
                return torch.nn.Conv2d.forward(self, input)
            # The short way. A compiled graph goes the long one, so that it guards on `_conv_forward`.
            is_usual = type(self) is Conv2d and self.padding_mode == "zeros"
            if is_usual and not (is_dynamo_compiling() or is_watched(False)):
                weight, bias = weight_and_bias(self)
                return conv2d.nowait(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
            if not is_fx_tracing():  # which follows parameters only as attributes
                weight, bias = weight_and_bias(self)
                return self._conv_forward(input, weight, bias)
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses override this, so `forward` must go through it."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if Conv2d.is_monkeypatched():
                return torch.nn.Conv2d._conv_forward(self, input, weight, bias)
        is_padded = self.padding_mode != "zeros"
        if is_padded:
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not is_watched():
                padding = 0 if is_padded else self.padding
                return conv2d.nowait(input, weight, bias, self.stride, padding, self.dilation, self.groups)
        if is_padded:
            return torch.conv2d(input, weight, bias, self.stride, (0, 0), self.dilation, self.groups)
        return torch.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


fusions.register(Conv2d)
