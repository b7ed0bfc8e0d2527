"""`with_config` of a tuned function: one config that passes the check, or else an error. No other serves for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..checking.agreement import ALONE, IN_PART
from ..core.errors import ArgumentError, CheckError, suggest
from ..core.space import Config, config_key
from ..manifest.options import TuningOptions
from ..runtime import settings
from ..store.trials import VERDICTS, TrialLog, by_config
from ..store.winners import Winner
from .kernel import TunedKernel
from .problem import Inputs, KernelCall
from .proving import PANEL, TuningError, proved


def kernel_with(
    call: KernelCall, knobs: Mapping[str, Any], tune: Callable[[], Any], inputs: Inputs, options: TuningOptions
) -> TunedKernel:
    """The winner gives the other knobs and, where there is no reference, the configs that this one must agree with."""
    known = {name for config in call.configs for name in call.original(config)}
    if unknown := sorted(knobs.keys() - known):
        raise ArgumentError(f"{call.name} has no knob {unknown[0]!r}; {suggest(unknown[0], known)}")
    problem, failure = call.open(inputs), None
    try:
        winner = tune().winner
    except TuningError as error:  # this config's own error says more, and it may be one that the search lacked
        winner, failure = _no_winner(call), error
    if call.has_reference:
        call.consult_reference(problem)
    config = call.admit(knobs, winner.config)
    panel = [config, *(each["config"] for each in winner.finalists if each["config"] != config)]
    binary = proved(call, problem, inputs, panel, settings.current().cache_dir, options, winner, True)
    if failure and not call.has_reference:  # it runs, but there is nothing for it to agree with
        raise failure
    if problem.op.is_voted_on and not _has_peer(call, panel):
        log = TrialLog(settings.current().cache_dir, call.device.name, call.name, problem.workload.key)
        if (trial := by_config(log.read()).get(config_key(config))) is None or trial.program != binary.program:
            winner = replace(winner, search=winner.search | {"check": IN_PART if call.has_reference else ALONE})
        elif trial.status in VERDICTS:
            raise CheckError(f"{call.name} with {call.original(config)} did not pass its check: {trial.message}")
    time_us = (winner.finalist(config) or {}).get("time_us", math.nan)  # it is not timed
    kernel = TunedKernel(call, problem, replace(winner, config=config, time_us=time_us), binary, options, False)
    kernel.is_pinned = True
    return kernel


def _has_peer(call: KernelCall, panel: Sequence[Config]) -> bool:
    """Only a search can compare configs whose tensors differ in shape, as their workspaces may."""
    own, *others = map(call.declared_by, panel[:PANEL])
    return own in others


def _no_winner(call: KernelCall) -> Winner:
    return Winner({}, {}, {}, call.name, call.probed, math.nan, [], math.nan, None, None, [], {}, "", {}, {}, "")
