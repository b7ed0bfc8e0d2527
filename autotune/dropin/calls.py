"""A call of a tuned function as JSON, which its winner keeps so that another process can make it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.workload import TensorSpec


def describe_call(
    function: Callable[..., Any], jit: Any, given: Mapping[str, Any], by_position: int, has_inputs: bool
) -> dict[str, Any]:
    """It is empty unless another process could make the call. It `has_inputs` under `set_autotune_inputs`."""
    namespace = function.__globals__
    if getattr(namespace.get(function.__name__), "jit_impl", None) is not jit or "__file__" not in namespace:
        return {}
    try:
        arguments = {name: _described(value) for name, value in given.items()}
    except TypeError:
        return {}
    module = getattr(namespace.get("__spec__"), "name", "") if namespace.get("__package__") else ""
    call = {"function": function.__name__, "module": module, "arguments": arguments, "by_position": by_position}
    return call | ({"has_inputs": True} if has_inputs else {})


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"tensor": TensorSpec.of(value).to_json()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, str):  # TileLang's dtypes too
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise TypeError


def argument_from(described: Any) -> Any:
    """With a `TensorSpec` for a tensor."""
    match described:
        case {"tensor": spec}:
            strides = spec.get("strides")
            return TensorSpec(tuple(map(int, spec["shape"])), spec["dtype"], strides and tuple(map(int, strides)))
        case {"dtype": name} if isinstance(dtype := getattr(torch, name), torch.dtype):
            return dtype
        case list():
            return tuple(map(argument_from, described))
    return described
