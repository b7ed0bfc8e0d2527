"""Reads a layer's parameters without `Module.__getattr__`, which takes up to a microsecond for each."""

from torch import Tensor, nn


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    try:
        return layer._parameters["weight"], layer._parameters["bias"]  # type: ignore[return-value]
    except (KeyError, AttributeError):  # pruning, parametrizations and replicas keep them elsewhere
        return layer.weight, layer.bias  # type: ignore[return-value]
