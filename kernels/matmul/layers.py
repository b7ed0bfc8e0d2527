"""PyTorch's linear layer, on tuned kernels."""

import torch
from torch import Tensor

from ..leaves import record_as_leaf, tracer_of
from ..parameters import weight_and_bias
from .definition import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, on tuned kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this block, and only in this spelling
            tracer = tracer_of(self, input)
            if tracer is not None:
                if tracer.root is not self:
                    return record_as_leaf(tracer, self, input)
            elif not (torch.jit.is_tracing() or getattr(input, "is_nested", False)):  # TorchScript calls no kernels
                weight, bias = weight_and_bias(self)
                return linear(input, weight, bias)
        return torch.nn.functional.linear(input, self.weight, self.bias)


LAYERS = {torch.nn.Linear: Linear}
