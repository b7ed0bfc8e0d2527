"""The jobs that check and time candidates. Those of a search write its trials, so none is lost with the tuner."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch

from ...checking.check import WrongResultError
from ...checking.existing import KernelChecks
from ...core.errors import AutotuneError, MachineError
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

_evaluators: dict[str, Evaluator] = {}  # they stay between jobs, since searches take turns


def measure(report: Reporter, sent: SentTask, candidates: Sequence[Candidate], best_us: float | None) -> None:
    with holding_device(report, sent, candidates, logs=True, is_final=False) as trials:
        for index, candidate in enumerate(candidates):
            running = partial(trials.running, index)
            with trials.blaming(index):
                trials.evaluator.check_kept_cases(candidate, running)
                time_us = quick_time(trials.evaluator.sampler(candidate), best_us, running)
            if index not in trials.failed:
                trials.add(index, "ok", round(time_us, 4))
                best_us = min(best_us or time_us, time_us)


def time_finalists(report: Reporter, sent: SentTask, candidates: Sequence[Candidate], logs: bool) -> None:
    """Check the finalists on every case and, if all pass, time them in turns with PyTorch."""
    with holding_device(report, sent, candidates, logs) as trials:
        evaluator, count = trials.evaluator, len(candidates)
        trials.check_every_case(range(count))
        samplers: dict[int | str, timer.Sampler] = {}
        for index, candidate in enumerate(candidates):
            if not trials.failed:
                with trials.blaming(index):
                    samplers[index] = evaluator.sampler(candidate)
        if trials.failed:
            return
        report.preparing()
        with report.tolerating(f"PyTorch cannot be timed on {evaluator.workload.op}"):
            samplers["eager"] = evaluator.baseline_sampler(evaluator.torch_call)
        times = trials.time_in_turns(samplers)
        alone = {}
        if len(evaluator.stopwatch.sets) > 1 and count > 1:
            launches = map(evaluator.launch, candidates)
            alone = trials.time_in_turns(dict(enumerate(map(evaluator.stopwatch.lone_sampler, launches))))
        baselines = {name: each for name, each in times.items() if isinstance(name, str)}
        report.send(Timed([times[index] for index in range(count)], list(alone.values()), baselines))
        forget(sent)


class Trials:
    """One job's candidates, and what becomes of them."""

    def __init__(self, report: Reporter, evaluator: Evaluator, candidates: Sequence[Candidate], logs: bool) -> None:
        self.report, self.evaluator, self.task, self.candidates = report, evaluator, evaluator.task, candidates
        self._logs = logs
        self.failed: set[int] = set()
        for candidate in candidates:
            try:
                evaluator.kernel(candidate)
            except MachineError:
                Binaries(self.task.cache_dir).discard(candidate.binary)  # so that the next run builds it again
                raise

    def running(self, index: int) -> None:
        self.report.step([index], self.task.timeout)

    def add(self, index: int, status: str, time_us: float | None = None, message: str = "") -> None:
        candidate = self.candidates[index]
        trial = self.task.trial(candidate.config, candidate.binary, status, time_us, message)
        if self._logs:
            self.task.log.append(trial)
        self.report.send(Tried(index, trial))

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
            self.failed.add(index)
            self.add(index, status, message=message)
            harmless = not error.strayed if isinstance(error, WrongResultError) else isinstance(error, AutotuneError)
            if not harmless:  # a CUDA error sticks to its context
                raise UnsoundError from error

    def check_every_case(self, indices: Sequence[int]) -> None:
        """Those that pass get their proofs stored."""
        evaluator, task = self.evaluator, self.task

        def attempt(test: Callable[[int, Candidate], None]) -> None:
            for index in (each for each in indices if each not in self.failed):
                with self.blaming(index):
                    test(index, self.candidates[index])
            self.report.preparing()

        attempt(lambda index, candidate: evaluator.check_kept_cases(candidate, partial(self.running, index)))
        for case in evaluator.other_cases():
            attempt(lambda index, candidate: evaluator.check(candidate, case))  # noqa: B023, F821
            del case  # before the next one is made
        for candidate in (self.candidates[index] for index in indices if index not in self.failed):
            proofs = Proofs(task.cache_dir, task.request(candidate.config), candidate.binary, task.reference)
            proofs.add(Verdict(evaluator.tolerances, candidate.sizes))

    def time_in_turns(self, samplers: Mapping[Key, timer.Sampler]) -> dict[Key, Summary]:
        """A key is a candidate's index, or the name of a baseline."""

        def before(key: Key) -> None:
            self.running(key) if isinstance(key, int) else self.report.preparing()

        with watching_cores(self.task.device, lambda message: self.report.send(Warned(message))):
            return {key: Summary.of(samples) for key, samples in interleave(samplers, before).items()}


@contextmanager
def holding_device(
    report: Reporter, sent: SentTask, candidates: Sequence[Candidate], logs: bool, is_final: bool = True
) -> Iterator[Trials]:
    """A final job makes every case, and times PyTorch too."""
    device = sent.device

    def make_room(task: Task) -> None:
        # Making a case takes many times its tensors: copies for a float64 reference, and its temporaries.
        _release(memory_of(device) // 3 - 12 * sum(spec.nbytes for spec in task.workload.present.values()))

    def create(task: Task, others: Sequence[KernelChecks], with_baseline: bool = False) -> Evaluator:
        make_room(task)
        evaluator = Evaluator(task, others)
        if with_baseline:
            evaluator.stopwatch.run(evaluator.torch_call)
        report.send(Floor(timer.floor_us(device, task.op.traffic(task.workload))))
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
            make_room(evaluator.task)
        evaluator = evaluator or sent.open(create)
        sent.set_switches()
        evaluator.activate()
        if is_final and sent.origin and evaluator.op.baseline:
            evaluator = with_working_baseline(evaluator)
        _evaluators[sent.name] = evaluator
        yield Trials(report, evaluator, candidates, logs)


def forget(sent: SentTask) -> None:
    del _evaluators[sent.name]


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
