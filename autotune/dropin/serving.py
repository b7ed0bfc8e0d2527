"""Finds the kernel for one call of a tuned function: a stored winner, a sibling's config, or else a search."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..backends import BACKENDS
from ..backends.request import Request
from ..core.errors import BuildError, CompilerMissingError, NotTunedError, UnsupportedError
from ..manifest.options import TuningOptions
from ..runtime import settings
from ..runtime.selection import summarise
from ..store.programs import Programs
from ..store.trials import Trial
from ..store.validity import ranked, staleness
from ..store.winners import Winner, Winners
from .kernel import TunedKernel
from .problem import Inputs, KernelCall, Problem
from .proving import panel_of, proved
from .workers import workers

_FINISHED = ("budget", "converged", "floor")


def kernel_for(
    call: KernelCall,
    inputs: Inputs,
    options: TuningOptions,
    sibling: TunedKernel | None = None,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> TunedKernel:
    """`sibling` is of a call that differs only in arguments of `do_not_specialize`."""
    active = settings.current()
    if sibling and call.traces_like(sibling.call, panel_of(sibling.winner)):
        return sibling
    problem = call.open(inputs)
    winner = _stored(call, problem, options)
    if known := winner or (sibling and sibling.call.configs == call.configs and sibling.winner):
        try:
            binary = proved(call, problem, inputs, panel_of(known), active.cache_dir, options, known, known is winner)
            return TunedKernel(call, problem, known, binary, options, searched=False)
        except CompilerMissingError:
            raise
        except BuildError:  # a search tells whether another config does better
            options = options.model_copy(update={"force": True})
    if active.on_miss == "error":
        raise NotTunedError(f"{summarise(problem.workload)} has no winner on {call.device.name}; on_miss is 'error'")
    if call.device.kind == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(f"{call.name} cannot be tuned while a CUDA graph is captured; call it once before")
    BACKENDS[call.device.kind].require_compiler()
    with workers() as pool:
        pool.server_for(call.device.kind)  # it loads PyTorch while we load Optuna and build
        from .searching import search

        winner, binary = search(call, problem, inputs, pool, active.cache_dir, options, on_trial)
    return TunedKernel(call, problem, winner, binary, options, searched=True)


def _stored(call: KernelCall, problem: Problem, options: TuningOptions) -> Winner | None:
    """The winner of a search that did all that this one would. Only its own config is traced."""
    cache_dir = settings.current().cache_dir
    for winner in [] if options.force else ranked(Winners(cache_dir), problem.op, problem.workload, call.device):
        stop, budget = winner.search.get("stop"), winner.search.get("budget", 0)
        is_finished = stop == "exhausted" or (stop in _FINISHED and budget >= options.trials)
        request = Request.of(problem.op, problem.workload, winner.config, call.device)
        if is_finished and winner.config in call.configs and not staleness(winner, request, Programs(cache_dir)):
            return winner
    return None
