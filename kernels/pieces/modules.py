"""What the families' layers share."""

from collections.abc import Callable
from types import FunctionType

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Without `Module.__getattr__`, which takes up to a microsecond for each."""
    if not is_dynamo_compiling():  # which would guard on each of these tests
        own, parameters = layer.__dict__, layer._parameters
        if "weight" in parameters and "bias" in parameters and "weight" not in own and "bias" not in own:
            return parameters["weight"], parameters["bias"]  # type: ignore[return-value]
    # Pruning, parametrizations and replicas keep them elsewhere.
    return layer.weight, layer.bias  # type: ignore[return-value]


def weight_of(layer: nn.Module) -> Tensor:
    """The same, for a layer that has no bias."""
    weight = layer._parameters.get("weight")
    return layer.weight if weight is None or "weight" in layer.__dict__ else weight  # type: ignore[return-value]


def torch_forward(layer: type[nn.Module]) -> Callable[..., Tensor]:
    """To be stored as `_torch_forward`: TorchScript cannot compile `super()`, and goes by a function's own name."""
    forward = layer.forward
    return FunctionType(forward.__code__, forward.__globals__, "_torch_forward", forward.__defaults__)
