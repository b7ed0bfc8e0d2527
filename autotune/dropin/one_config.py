"""`with_config` of a tuned function: one config that passes the check, or else an error. No other serves for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.errors import ArgumentError, suggest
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
    binary = proved(call, problem, inputs, panel, cache_dir, options, tuned.winner, True)
    time_us = (tuned.winner.finalist(config) or {}).get("time_us", math.nan)  # it is not timed
    kernel = TunedKernel(call, problem, replace(tuned.winner, config=config, time_us=time_us), binary, options, False)
    kernel.is_pinned = True
    return kernel
