"""What a layer needs in order to give TorchScript PyTorch's own forward."""

from types import FunctionType
from typing import Any


def torch_forward(layer: Any) -> Any:
    """To be stored as `_torch_forward`: TorchScript cannot compile `super()`, and goes by a function's own name."""
    forward = layer.forward
    return FunctionType(forward.__code__, forward.__globals__, "_torch_forward", forward.__defaults__)
