"""Runs the ordinary search for one call of a tuned kernel. It is imported on a miss, since it loads Optuna."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..checking import switches
from ..checking.agreement import TIED, UNSTEADY
from ..core.errors import ArgumentError, UnsupportedError
from ..core.space import Config, config_key
from ..core.text import describe_config, printable
from ..core.workload import digest
from ..manifest.entries import Entry
from ..manifest.options import TuningOptions
from ..store.binaries import Binary
from ..store.trials import Trial
from ..store.winners import Winner
from ..tuning.local import LocalExecutor
from ..tuning.run import Run
from ..tuning.target import Target
from ..workers.pool import WorkerPool
from ..workers.sending import SentTask
from ..workers.task import Candidate, Task
from .problem import Inputs, KernelCall, Problem
from .proving import TuningError

_UNPREPARED = "the workload cannot be prepared"
_MAY_DIFFER = (
    "If right results may differ, widen rtol and atol, or give the kernel a manual_check_prog. "
    "skip_check=True takes the fastest config, right or wrong."
)
_ADVICE = {
    TIED: f"The configs disagree, and nothing tells which are right: give the kernel a ref_prog. {_MAY_DIFFER}",
    UNSTEADY: f"Look for a race, or for an output that is added to before it is set. {_MAY_DIFFER}",
    "differs from the reference": "Mend the kernel or its ref_prog. If they only round differently, widen rtol and "
    "atol; if a few elements may be far off, raise max_mismatched_ratio above 0.01.",
    "with timeout": "Look for a loop or a barrier that never ends, or else raise timeout.",
    "with error": "It may read or write out of bounds. If it takes only some values, give it those with "
    "set_autotune_inputs(...) or supply_prog.",
}


class _Executor(LocalExecutor):
    def __init__(
        self,
        call: KernelCall,
        problem: Problem,
        inputs: Inputs,
        is_recorded: bool,
        pool: WorkerPool,
        cache_dir: Path,
        jobs: int | None,
        on_trial: Callable[[Trial], None],
    ) -> None:
        super().__init__([call.device], pool, cache_dir, jobs, on_trial)
        self._call, self._problem, self._inputs, self._is_recorded = call, problem, inputs, is_recorded
        self._others: dict[str, tuple[Problem, SentTask | None]] = {digest(call.signature.declared): (problem, None)}

    def candidate(self, target: Target, config: Config) -> Candidate:
        """One whose tensors have other shapes is checked and timed on tensors of its own."""
        candidate = super().candidate(target, config)
        declared = candidate.binary.descriptor["params"]
        if (name := digest(declared)) not in self._others:
            self._others[name] = self._other(target.task, declared, config)
        problem, sent = self._others[name]
        return replace(candidate, own_task=sent, problem=self._call.kind_of(problem.shapes))

    def _other(self, task: Task, declared: Any, config: Config) -> tuple[Problem, SentTask | None]:
        call, first = self._call, self._problem
        try:
            problem = call.problem(declared, self._inputs, config)
        except Exception:  # it fails its trial, on tensors that are not what it declares
            return first, None
        if problem.shapes.specs == first.shapes.specs:
            return first, None
        alike = (each for each, _ in self._others.values() if call.kind_of(each.shapes) == call.kind_of(problem.shapes))
        if problem.values and (peer := next(alike, None)) and peer.values:  # `supply_prog` draws new ones each time
            specs = problem.shapes.specs
            shared = {
                name: each for name, each in peer.values.items() if peer.shapes.specs.get(name) == specs.get(name)
            }
            problem = replace(problem, values={**problem.values, **shared})
        problem = call.with_recorded_reference(problem) if self._is_recorded else problem
        own = Task.of(problem.op, problem.workload, task.device, task.cache_dir, None, task.timeout)
        return problem, SentTask.of(replace(own, tensors=problem.snapshot, kept=task.kept), switches.read())


def search(
    call: KernelCall,
    problem: Problem,
    inputs: Inputs,
    pool: WorkerPool,
    cache_dir: Path,
    options: TuningOptions,
    on_trial: Callable[[Trial], None],
) -> tuple[Winner, Binary]:
    if call.has_reference:
        call.consult_reference(problem)

    def attempt(posed: Problem) -> Run:
        shape = "x".join(map(str, next(iter(posed.workload.present.values())).shape))
        entry = Entry(posed.op, shape, posed.workload, tensors=posed.snapshot)
        if call.device.kind == "cuda":
            torch.cuda.empty_cache()  # the runner needs room for its own tensors
        run = Run([entry], [call.device], cache_dir, options)
        executor = _Executor(call, posed, inputs, posed is not problem, pool, cache_dir, options.jobs, on_trial)
        run.execute(executor, time.monotonic(), show_progress=True)
        return run

    refusal = _refusal(call, problem, cache_dir)
    run = None if refusal else attempt(problem)
    if run is None or (call.profile.ref_prog and (run.results[0].reason or "").startswith(_UNPREPARED)):
        if refusal := _refusal(call, recorded := call.with_recorded_reference(problem), cache_dir):
            raise UnsupportedError(f"autotune cannot honour this manual_check_prog, which runs in a worker: {refusal}")
        run = attempt(recorded)
    if reason := run.results[0].reason:
        advice = _advice(call, reason, problem.op.has_blank_values and " inputs" in reason)
        raise TuningError(f"Auto-tuning failed for {call.name}: {reason}{advice}")
    (study,) = run.studies.values()
    winner = study.target.current_winner()
    if winner is None or (binary := study.target.binary(winner.config)) is None:
        raise ArgumentError(f"{call.name} traces to another program each time, so no winner can be kept for it")
    _report(call, winner, list(study.trials.values()))
    return winner, binary


def _refusal(call: KernelCall, problem: Problem, cache_dir: Path) -> str | None:
    """Why the user's functions cannot be sent to a worker."""
    if not (call.profile.ref_prog or call.profile.manual_check_prog):
        return None
    whole = SentTask.of(Task.of(problem.op, problem.workload, call.device, cache_dir, None, 1.0), {}).whole
    return whole.partition(": ")[2] if isinstance(whole, str) else None


def _advice(call: KernelCall, reason: str, is_blank: bool) -> str:
    lines = [next((advice for words, advice in _ADVICE.items() if words in reason), "Mend the kernel or its configs.")]
    if is_blank:
        lines += ["Its first float input is a constant, so random floats decide. If it needs others, tune it on those."]
    return "\n".join(["", *lines, f"`autotune show --op {call.name}` has each failure."])


def _report(call: KernelCall, winner: Winner, trials: list[Trial]) -> None:
    failures = Counter(trial.status for trial in trials if trial.status != "ok")
    failed = ", ".join(f"{count} {status}" for status, count in failures.items())
    tried = f"{len(trials)} of {len(set(map(config_key, call.configs)))} configs were tried"
    tried += f", and {failures.total()} failed ({failed}): see `autotune show --op {call.name}`" * bool(failures)
    print(printable(f"{call.name}: {describe_config(winner.config)} {winner.check}; {tried}"), file=sys.stderr)
