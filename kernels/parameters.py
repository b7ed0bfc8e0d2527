"""Reads a layer's parameters without `Module.__getattr__`, which takes up to a microsecond for each."""

from typing import Any

from torch import Tensor


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    try:
        return layer._parameters["weight"], layer._parameters["bias"]
    except (KeyError, AttributeError):  # pruning, parametrizations and replicas keep them elsewhere
        return layer.weight, layer.bias
