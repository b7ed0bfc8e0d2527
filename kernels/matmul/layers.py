"""PyTorch's linear layer, on tuned kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..leaves import record_as_leaf
from .definition import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, on tuned kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            if isinstance(input, Proxy):
                if input.tracer.root is not self:
                    return record_as_leaf(self, input)
            elif not (torch.jit.is_tracing() or input.is_nested):  # a TorchScript program cannot call the kernels
                return _apply(self, input)
        return torch.nn.functional.linear(input, self.weight, self.bias)


def _apply(layer: Any, input: Tensor) -> Tensor:
    try:  # `Module.__getattr__` would take up to a microsecond for each
        weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:  # pruning, parametrizations and replicas keep them elsewhere
        weight, bias = layer.weight, layer.bias
    return linear(input, weight, bias)


LAYERS = {torch.nn.Linear: Linear}
