"""What a layer needs in order to give TorchScript PyTorch's own forward."""

from collections.abc import Callable
from types import FunctionType

import torch


def torch_forward(layer: type[torch.nn.Module]) -> Callable[..., torch.Tensor]:
    """To be stored as `_torch_forward`: TorchScript cannot compile `super()`, and goes by a function's own name."""
    forward = layer.forward
    return FunctionType(forward.__code__, forward.__globals__, "_torch_forward", forward.__defaults__)
