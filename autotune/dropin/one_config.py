"""`with_config` of a tuned function: one config that passes the check, or else an error. No other serves for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..core.errors import ArgumentError, suggest
from ..core.workload import TensorSpec
from ..manifest.options import TuningOptions
from ..runtime import settings
from .kernel import TunedKernel
from .problem import Inputs, KernelCall
from .proving import proved


def kernel_with(
    call: KernelCall, knobs: Mapping[str, Any], tuned: TunedKernel, inputs: Inputs, options: TuningOptions
) -> TunedKernel:
    """`tuned` gives the other knobs and, where there is no reference, the configs that this one must agree with."""
    known = {name for config in call.configs for name in call.original(config)}
    if unknown := sorted(knobs.keys() - known):
        raise ArgumentError(f"{call.name} has no knob {unknown[0]!r}; {suggest(unknown[0], known)}")
    problem = call.open(inputs)
    config = call.admit(knobs, tuned.winner.config)
    others = (each["config"] for each in tuned.winner.finalists if each["config"] != config)
    panel, cache_dir = [config, *others], settings.current().cache_dir
    binary = proved(call, problem, inputs, panel, cache_dir, options, tuned.winner)
    time_us = (tuned.winner.finalist(config) or {}).get("time_us", math.nan)  # it is not timed
    kernel = TunedKernel(call, problem, replace(tuned.winner, config=config, time_us=time_us), binary, options, False)
    kernel.is_pinned = True
    return kernel


def describe_call(function: Callable[..., Any], jit: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What `autotune show` needs to write this call again. It is empty unless another process could make the call."""
    namespace = function.__globals__
    if getattr(namespace.get(function.__name__), "jit_impl", None) is not jit or "__file__" not in namespace:
        return {}
    try:
        arguments = {name: _described(value) for name, value in given.items()}
    except TypeError:
        return {}
    module = getattr(namespace.get("__spec__"), "name", "") if namespace.get("__package__") else ""
    return {"function": function.__name__, "module": module, "arguments": arguments}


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
