"""Keeps our layers whole under torch.fx, which does that only for PyTorch's own, and cannot trace inside ours."""

from typing import Any

from torch import Tensor
from torch.nn import Module


def record_as_leaf(layer: Module, *inputs: Any) -> Tensor:
    tracer = inputs[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), inputs, {})
