"""How hard to search. TileLang's tuner has no such options, so they come from `patch_tilelang` and the environment."""

from __future__ import annotations

import os
from typing import Any

import tilelang

from ..core.errors import ArgumentError
from ..manifest.options import TuningOptions

TRIALS = "AUTOTUNE_TRIALS"
_NO_TIMEOUT = 1e8

chosen: dict[str, Any] = {}  # by `patch_tilelang`


def options_for(timeout: float, trials: int | None, count: int) -> TuningOptions:
    """For a space of `count` configs."""
    env = tilelang.env
    limits = [int(env.TILELANG_AUTO_TUNING_CPU_COUNTS), int(env.TILELANG_AUTO_TUNING_MAX_CPU_COUNT)]
    jobs = min((each for each in limits if each > 0), default=None)
    options = TuningOptions.merged(
        {"trials": _trials_in_environment(), "force": env.is_autotune_cache_disabled()},
        chosen,
        {"trials": trials, "timeout": float(min(timeout or _NO_TIMEOUT, _NO_TIMEOUT))},
        {"jobs": jobs and min(jobs, len(os.sched_getaffinity(0)))},
    )
    # A few configs are all built at once, and loading the model's libraries would take longer than that.
    return options.model_copy(update={"sampler": "grid"}) if count <= min(options.trials, 24) else options


def _trials_in_environment() -> int | None:
    if (text := os.environ.get(TRIALS)) and not (text.isdecimal() and int(text) > 0):
        raise ArgumentError(f"{TRIALS} must be a positive whole number, not {text!r}")
    return int(text) if text else None
