"""Proves a config that is already known, with no search: for a new binary, another size or another argument."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..backends.request import Request
from ..core.errors import AutotuneError, BuildError, CheckError, UnsupportedError
from ..core.space import Config
from ..definition.tolerance import tolerances
from ..manifest.options import TuningOptions
from ..store.binaries import Binaries, Binary
from ..store.proofs import Proofs, Verdict
from ..store.winners import Winner
from ..workers.builds import BuildFailure, Outcome, build_all
from ..workers.prover import prover
from ..workers.task import Task
from .problem import Inputs, KernelCall, Problem
from .workers import workers

PANEL = 3  # the fewest that can outvote a wrong one


class TuningError(BuildError, RuntimeError):
    """No config has passed. TileLang's tuner raises `RuntimeError` then."""


def panel_of(winner: Winner) -> list[Config]:
    """Its config, and then the finalists that may check it, or serve a dynamic size at which it fails."""
    others = (each["config"] for each in winner.finalists if each["config"] != winner.config)
    return [winner.config, *others][:PANEL]


def proved(
    call: KernelCall,
    problem: Problem,
    inputs: Inputs,
    panel: Sequence[Config],
    cache_dir: Path,
    options: TuningOptions,
    known: Winner,
    is_its_own: bool,
) -> Binary:
    """The binary of the panel's first config. With no reference, it must agree with the others.

    The `known` winner tells whether random floats are valid. Its proofs count only if it is this problem's own.

    Raises `BuildError` if it cannot be built, or does not pass.
    """
    config, binaries = panel[0], Binaries(cache_dir)
    task = _task(call, problem, cache_dir, options)
    binary = binaries.find(task.request(config))
    if binary and _proofs(task, config, binary).prove(known if is_its_own else None):
        return binary
    if call.device.kind == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(f"{call.name} cannot be checked while a CUDA graph is captured; call it once before")
    prover.prepare(call.device)
    if call.has_reference and len(call.signature.outputs + call.signature.written) > 1:
        call.consult_reference(problem)
    panel = panel[: PANEL if problem.op.is_voted_on else 1]
    binary, *others = _built([task.request(each) for each in panel], binaries, options)
    assert binary is not None
    declared = binary.descriptor["params"]
    own = problem if declared == call.signature.declared else call.problem(declared, inputs, config)
    pairs = zip(panel[1:], others, strict=True)
    witnesses = [
        task.candidate(each, other) for each, other in pairs if other and other.descriptor["params"] == declared
    ]

    def check(posed: Problem) -> tuple[str, str]:
        given = replace(_task(call, posed, cache_dir, options), witnesses=tuple(witnesses)).on(posed.snapshot, known)
        return prover.check(given, given.candidate(config, binary))

    status, message = check(own)
    if status == "unchecked" and call.profile.ref_prog:
        status, message = check(call.with_recorded_reference(own))
    if status != "ok":
        raise CheckError(f"{call.name} with {call.original(config)} did not pass its check: {message}")
    if call.has_reference or known.finalists:  # else its search had no winner, and it has only been shown to run
        _proofs(task, config, binary).add(Verdict(tolerances(task.op, task.workload), {}))
    return binary


def _task(call: KernelCall, problem: Problem, cache_dir: Path, options: TuningOptions) -> Task:
    return Task.of(problem.op, problem.workload, call.device, cache_dir, None, options.timeout)


def _proofs(task: Task, config: Config, binary: Binary) -> Proofs:
    return Proofs(task.cache_dir, task.request(config), binary, task.reference)


def _built(requests: Sequence[Request], binaries: Binaries, options: TuningOptions) -> list[Binary | None]:
    """Only the first is needed."""
    outcomes: dict[Hashable, Outcome] = {}
    for request in requests:
        with suppress(AutotuneError):  # building it says what is wrong
            if binary := binaries.find(request):
                outcomes[request.name] = binary
    if missing := [request for request in requests if request.name not in outcomes]:
        with workers() as pool:
            build_all(pool, missing, binaries.cache_dir, outcomes, options)
    if isinstance(first := outcomes[requests[0].name], BuildFailure):
        raise BuildError(first.message)
    return [each if isinstance(each := outcomes[request.name], Binary) else None for request in requests]
