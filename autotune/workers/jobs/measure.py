"""The jobs that check and time candidates. Those of a search write its trials, so none is lost with the tuner."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from ...checking.check import WrongResultError
from ...checking.existing import KernelChecks
from ...core import timeline
from ...core.errors import AutotuneError, MachineError
from ...core.space import config_key
from ...runtime.fallback import torch_launches
from ...runtime.kernels import is_refusal
from ...store.binaries import Binaries
from ...store.proofs import Proofs, Verdict
from ...timing import timer
from ...timing.sampling import Key, interleave, quick_time
from ...timing.summary import Summary
from ..card import device_lock, watching_cores
from ..checker import memory_of
from ..evaluator import Evaluator
from ..events import Floor, Timed, Tried, Warned
from ..reporter import Reporter, UnsoundError, classify
from ..sending import SentTask
from ..task import Candidate, Task
from . import vote

_HIDES_HOST_US = 300  # behind a kernel this long, no call keeps the card waiting
_MOST_REPEATS, _REPEAT_SECONDS = 64, 2.0  # of each finalist's check, and for them all

_evaluators: dict[str, Evaluator] = {}  # they stay between jobs, since searches take turns


def measure(report: Reporter, sent: SentTask, candidates: Sequence[Candidate], best_us: float | None) -> None:
    with holding_device(report, sent, candidates, logs=True, is_final=False) as trials:
        outvoted = vote.outvoted_so_far(trials) if trials.votes and candidates else set()
        for index, candidate in enumerate(candidates):
            if index in trials.failed:
                continue
            running, evaluator = partial(trials.running, index), trials.evaluator_of(candidate)
            with trials.blaming(index):
                if evaluator.op.has_reference:
                    with timeline.span("check", config=candidate.config):
                        evaluator.check_kept_cases(candidate, running)
                with timeline.span("time", config=candidate.config):
                    time_us = quick_time(evaluator.search_sampler(candidate), best_us, running)
            if index not in trials.failed:
                trials.add(index, "ok", round(time_us, 4), is_outvoted=index in outvoted)
                best_us = best_us if index in outvoted else min(best_us or time_us, time_us)


def time_finalists(
    report: Reporter,
    sent: SentTask,
    candidates: Sequence[Candidate],
    logs: bool,
    voters: int = 0,
    is_suspect: bool = False,
) -> None:
    """Check the finalists on every case and, if all pass, time them in turns with PyTorch.

    The last `voters` of the candidates are no finalists, and are only checked. A search `is_suspect` if any of its
    configs has been wrong.
    """
    with holding_device(report, sent, candidates, logs) as trials:
        evaluator, count = trials.evaluator, len(candidates) - voters
        with timeline.span("check on every case", configs=len(candidates)):
            checks = trials.check_every_case(range(len(candidates)), range(count), is_suspect)
        samplers: dict[int | str, timer.Sampler] = {}
        for index, candidate in enumerate(candidates[:count]):
            if trials.failed.isdisjoint(range(count)):
                own = trials.evaluator_of(candidate)
                with trials.blaming(index):
                    samplers[index] = own.sampler(candidate)
        if not trials.failed.isdisjoint(range(count)):
            return
        report.preparing()
        if evaluator.op.baseline or (evaluator.op.has_reference and evaluator.op.expect is None):
            with report.tolerating(f"PyTorch cannot be timed on {evaluator.workload.op}"):
                samplers["eager"] = evaluator.baseline_sampler(evaluator.torch_call)
        times = trials.time_in_turns(samplers)
        alone = {}
        if len(evaluator.stopwatch.sets) > 1 and count > 1:
            pairs = ((trials.evaluator_of(each), each) for each in candidates[:count])
            lone = (own.stopwatch.lone_sampler(own.launch(each)) for own, each in pairs)
            alone = trials.time_in_turns(dict(enumerate(lone)))
        baselines = {name: each for name, each in times.items() if isinstance(name, str)}
        host_us = _host_times(trials, times) if baselines and evaluator.device.kind == "cuda" else {}
        kernels = [times[index] for index in range(count)]
        between = _times_between(trials, times)
        report.send(Timed(kernels, list(alone.values()), baselines, host_us, checks, between))
        forget(sent)


def _times_between(trials: Trials, keys: Iterable[int | str]) -> dict[int | str, Summary]:
    """The same contenders, in the middle of a range of sizes."""
    evaluator, samplers = trials.evaluator, dict[int | str, timer.Sampler]()
    if evaluator.between is None:
        return {}
    for key in keys:
        if isinstance(key, str):
            trials.report.preparing()
            with trials.report.tolerating(f"PyTorch cannot be timed in the middle of a range of {evaluator.op.name}"):
                samplers[key] = evaluator.baseline_sampler(evaluator.torch_call, evaluator.between[1])
        else:
            trials.running(key)
            samplers[key] = evaluator.between_sampler(trials.candidates[key])
    return trials.time_in_turns(samplers)


def _host_times(trials: Trials, times: Mapping[int | str, Summary]) -> dict[str, float]:
    """By each finalist's config, and `eager` for PyTorch as it would serve."""
    candidates = trials.candidates

    def sampler(key: int | str) -> timer.Sampler:
        if isinstance(key, str):
            own = trials.evaluator
            return own.stopwatch.host_sampler(torch_launches(own.op, own.workload)[1])
        own = trials.evaluator_of(candidates[key])
        return own.stopwatch.host_sampler(own.launch(candidates[key]))

    samplers = {key: sampler(key) for key, each in times.items() if each.time_us < _HIDES_HOST_US}
    return {
        key if isinstance(key, str) else config_key(candidates[key].config): round(each.time_us, 2)
        for key, each in trials.time_in_turns(samplers, is_rough=True).items()  # only a gap of a tenth counts
    }


class Trials:
    """One job's candidates, and what becomes of them."""

    def __init__(self, report: Reporter, evaluator: Evaluator, candidates: Sequence[Candidate], logs: bool) -> None:
        self.report, self.evaluator, self.task, self.candidates = report, evaluator, evaluator.task, candidates
        self._logs = logs
        self.votes = logs and evaluator.op.is_voted_on  # in a search, the candidates are each other's check
        self.failed: set[int] = set()
        for candidate in candidates:
            try:
                evaluator.kernel(candidate)
            except MachineError:
                Binaries(self.task.cache_dir).discard(candidate.binary)  # so that the next run builds it again
                raise

    def running(self, index: int) -> None:
        self.report.step([index], self.task.timeout)

    def evaluator_of(self, candidate: Candidate) -> Evaluator:
        if (sent := candidate.own_task) is None:
            return self.evaluator
        if sent.name not in _evaluators:
            self.report.preparing()
            _make_room(self.task)
            _evaluators[sent.name] = sent.open(Evaluator)
        return _evaluators[sent.name]

    def fail(self, index: int, status: str, message: str) -> None:
        self.failed.add(index)
        self.add(index, status, message=message)

    def add(
        self, index: int, status: str, time_us: float | None = None, message: str = "", is_outvoted: bool = False
    ) -> None:
        candidate = self.candidates[index]
        trial = self.task.trial(candidate.config, candidate.binary, status, time_us, message)
        if self._logs:
            self.task.log.append(trial)
        self.report.send(Tried(index, trial, is_outvoted))

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        """Turn an error into the candidate's failed trial."""
        self.running(index)
        try:
            yield
        except Exception as error:
            status, message = classify(error)
            if is_refusal(message):
                Binaries(self.task.cache_dir).discard(self.candidates[index].binary)
            self.fail(index, status, message)
            harmless = not error.strayed if isinstance(error, WrongResultError) else isinstance(error, AutotuneError)
            if not harmless:  # a CUDA error sticks to its context
                raise UnsoundError from error

    def check_every_case(
        self, indices: Sequence[int], finalists: Sequence[int] = (), is_suspect: bool = False
    ) -> dict[int, str]:
        """Those that pass get their proofs stored. After a vote, it says how each has passed."""
        by_task: dict[str | None, list[int]] = {}
        for index in (each for each in indices if each not in self.failed):
            by_task.setdefault(getattr(self.candidates[index].own_task, "name", None), []).append(index)
        for group in by_task.values() if self.task.op.has_reference or not self.votes else ():
            self._check_cases(self.evaluator_of(self.candidates[group[0]]), group)
        checks = vote.decide(self, indices) if self.votes else {}
        if (is_suspect or self.failed) and self.failed.isdisjoint(finalists):
            self._look_for_races(finalists)
        for group in by_task.values():
            evaluator = self.evaluator_of(self.candidates[group[0]])
            task = evaluator.task
            for candidate in (self.candidates[index] for index in group if index not in self.failed):
                proofs = Proofs(task.cache_dir, task.request(candidate.config), candidate.binary, task.reference)
                proofs.add(Verdict(evaluator.tolerances, candidate.sizes))
        return checks

    def _check_cases(self, evaluator: Evaluator, indices: Sequence[int]) -> None:
        def attempt(test: Callable[[int, Candidate], None]) -> None:
            for index in (each for each in indices if each not in self.failed):
                with self.blaming(index):
                    test(index, self.candidates[index])
            self.report.preparing()

        attempt(lambda index, candidate: evaluator.check_kept_cases(candidate, partial(self.running, index)))
        for case in evaluator.other_cases():
            attempt(lambda index, candidate: evaluator.check(candidate, case))  # noqa: B023, F821
            del case  # before the next one is made

    def _look_for_races(self, indices: Sequence[int]) -> None:
        """A race that made one config wrong may be in the others too, and show more seldom there."""
        for index in indices:
            candidate, end = self.candidates[index], time.monotonic() + _REPEAT_SECONDS / len(indices)
            evaluator = self.evaluator_of(candidate)
            for _ in range(_MOST_REPEATS):
                if index in self.failed or time.monotonic() > end:
                    break
                with self.blaming(index):
                    evaluator.check_again(candidate)

    def time_in_turns(self, samplers: Mapping[Key, timer.Sampler], is_rough: bool = False) -> dict[Key, Summary]:
        """A key is a candidate's index, or the name of a baseline."""

        def before(key: Key) -> None:
            self.running(key) if isinstance(key, int) else self.report.preparing()

        watching = watching_cores(self.task.device, lambda message: self.report.send(Warned(message)))
        with timeline.span("time in turns", contenders=len(samplers)), watching:
            return {key: Summary.of(samples) for key, samples in interleave(samplers, before, is_rough).items()}


@contextmanager
def holding_device(
    report: Reporter, sent: SentTask, candidates: Sequence[Candidate], logs: bool, is_final: bool = True
) -> Iterator[Trials]:
    """A final job makes every case, and times PyTorch too."""
    device = sent.device

    def create(task: Task, others: Sequence[KernelChecks], with_baseline: bool = False) -> Evaluator:
        _make_room(task)
        evaluator = Evaluator(task, others)
        if logs:
            evaluator.prepare_between()
        if with_baseline:
            evaluator.stopwatch.run(evaluator.torch_call)
        if task.op.has_reference:  # else a config that skips its work would end the search before it is outvoted
            report.send(Floor(evaluator.floor_us()))
        return evaluator

    def with_working_baseline(evaluator: Evaluator) -> Evaluator:
        """The baseline may need the op's file too. If that does not help, the workload is timed without it."""
        with suppress(Exception):
            try:
                evaluator.stopwatch.run(evaluator.torch_call)
            except Exception:
                return sent.open(partial(create, with_baseline=True))
        return evaluator

    report.step([], None)
    with device_lock(device):
        report.preparing()
        if device.kind == "cuda":
            torch.cuda.set_device(device.index)
            torch.backends.cudnn.benchmark = True
        else:
            torch.set_num_threads(device.units)
        if (evaluator := _evaluators.pop(sent.name, None)) and is_final:
            _make_room(evaluator.task)
        if evaluator is None:
            with timeline.span("make inputs and reference"):
                evaluator = sent.open(create)
        sent.set_switches()
        evaluator.activate()
        if is_final and sent.origin and evaluator.op.baseline:
            evaluator = with_working_baseline(evaluator)
        _evaluators[sent.name] = evaluator
        yield Trials(report, evaluator, candidates, logs)


def forget(sent: SentTask) -> None:
    _evaluators.pop(sent.name, None)


def _make_room(task: Task) -> None:
    # Making a case takes many times its tensors: copies for a float64 reference, and its temporaries.
    _release(memory_of(task.device) // 3 - 12 * sum(spec.nbytes for spec in task.workload.present.values()))


def _release(keep_bytes: int) -> None:
    """Drop those unused for longest."""
    while _evaluators and sum(each.size for each in _evaluators.values()) > keep_bytes:
        del _evaluators[next(iter(_evaluators))]
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.memory_allocated() > keep_bytes:
        gc.collect()  # one that failed a check lives on in a cycle through the traceback
    if not _evaluators and torch.cuda.memory_reserved() > keep_bytes:  # getting it back from the driver is slow
        timer.release_graph_memory()
