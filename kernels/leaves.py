"""Keeps our layers whole under torch.fx, which does that only for PyTorch's own, and cannot trace inside ours."""

from typing import Any

from torch import Tensor
from torch.fx import Proxy, _symbolic_trace
from torch.nn import Module

from autotune.errors import UnsupportedError


def tracer_of(layer: Any, input: Any) -> Any:
    """The tracer that is running this layer, or None."""
    if isinstance(input, Proxy):
        return input.tracer
    # A buffer arrives as a plain tensor, and running the layer on it would freeze the result into the graph.
    if _symbolic_trace._is_fx_tracing_flag and isinstance(weight := layer.weight, Proxy):
        return weight.tracer
    return None


def record_as_leaf(tracer: Any, layer: Module, *inputs: Any) -> Tensor:
    path = tracer.path_of_module(layer)
    if layer._forward_hooks or layer._forward_pre_hooks:  # they are being traced, and the leaf would run them again
        raise UnsupportedError(f"the patched layer {path!r} has hooks, so torch.fx must trace the model before `patch`")
    return tracer.create_proxy("call_module", path, inputs, {})
