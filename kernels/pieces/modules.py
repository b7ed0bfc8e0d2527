"""What the families' layers share."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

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


def as_shipped(layer: type[nn.Module], function: str, *methods: str) -> tuple[tuple[Any, str, Any], ...]:
    """To be stored as `_shipped`: the code of PyTorch's that a layer's op stands for. `function` is one of `F`."""
    places = [*((layer, name) for name in ("forward", *methods)), (nn.functional, function)]
    return tuple((owner, name, _if_pytorchs(getattr(owner, name))) for owner, name in places)


def _if_pytorchs(function: Any) -> Any:
    module = getattr(function, "__globals__", {}).get("__name__", "")  # `wraps` would have copied `__module__`
    return function if inspect.isbuiltin(function) or module.startswith("torch.") else None


def is_monkeypatched(layer: Any) -> bool:
    """Tools for LoRA, tiling and profiling put their own code in place of PyTorch's, and that must then run.

    Pass the class where you can: torch.compile then guards on the answer once, and not for each layer.
    """
    for owner, name, shipped in layer._shipped:  # noqa: SIM110 - a generator would take three times as long
        if getattr(owner, name) is not shipped:
            return True
    return False
