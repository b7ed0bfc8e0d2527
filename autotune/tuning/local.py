"""Runs studies on this host. They share one pool of builders, so that some build while others are timed."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..backends import BACKENDS
from ..backends.resources import LaunchError, require_launchable
from ..core import timeline
from ..core.device import Device
from ..core.errors import CompilerMissingError
from ..core.space import Config, config_key
from ..manifest.imports import switches_for
from ..search.loop import ROUND
from ..store.binaries import Binary
from ..store.trials import Trial
from ..workers.builds import BATCH, BuildFailure, BuildQueue, Outcome
from ..workers.card import warn_if_busy
from ..workers.events import Done, Event, Floor, Lost, Timed, Tried
from ..workers.jobs import measure
from ..workers.pool import POLL_SECONDS, WorkerPool
from ..workers.process import Worker
from ..workers.sending import SentTask
from ..workers.task import Candidate
from . import finals
from .priors import PriorTrials
from .scheduler import Running
from .study import Study
from .target import Target

_HEAD_START = 40  # trials of an op's first workload before the others begin, so that they can learn from it
_MOST_UNATTENDED = 0.25  # seconds of opening studies. Those that open sooner start together, and fill larger batches
_GRACE_SECONDS = 2.0  # for a job whose study is out of time. A new runner costs as much, and has no study's tensors


@dataclass(eq=False)
class _Pipeline:
    """A study's configs between `ask` and `tell`. All of its times are taken on one card."""

    running: Running
    study: Study
    card: Device
    sent: SentTask
    to_measure: list[Config] = field(default_factory=list)
    runner: Worker | None = None  # while that works for it
    candidates: list[Candidate] = field(default_factory=list)  # of that job
    untried: set[int] = field(default_factory=set)
    timed: Timed | None = None
    in_finals: bool = False
    out_of_time: bool = False
    job_deadline: float = math.inf
    was_crowded: bool = False
    refused_at: int | None = None  # the count of trials at which its search had nothing more to give
    rebuilt: list[Config] = field(default_factory=list)


class LocalExecutor:
    def __init__(
        self,
        devices: Sequence[Device],
        pool: WorkerPool,
        cache_dir: Path,
        jobs: int | None = None,
        on_trial: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        """The `devices` are of one kind."""
        self._cards, self._kind, self._pool, self._on_trial = devices, devices[0].kind, pool, on_trial
        cores = len(os.sched_getaffinity(0))
        self._builders = jobs or (max(cores - len(devices), 1) if self._kind == "cuda" else cores)
        self._builds = BuildQueue(pool, cache_dir, self._builders)
        self._priors = {device.name: PriorTrials(cache_dir, device) for device in devices}
        self._pipelines: list[_Pipeline] = []
        self._attended = time.monotonic()

    def width(self, model: Device) -> int:
        cards = sum(card.name == model.name for card in self._cards)
        return math.ceil(max(self._builders / len(self._cards), 2) * cards)

    def obstacle(self, model: Device) -> str | None:
        try:
            BACKENDS[self._kind].require_compiler()
        except CompilerMissingError as error:
            return str(error)
        return None

    def should_wait(self, study: Study) -> bool:
        """For another workload of its op, until that has ended or has enough trials to learn from."""
        target, options = study.target, study.target.options
        if not options.warm_start or options.sampler != "model" or target.space.combinations <= options.trials:
            return False
        searching = (each for each in self._pipelines if not each.in_finals and each.running.deadline == math.inf)
        if not any(each.study.target.op is target.op and each.card.name == target.device.name for each in searching):
            return False
        priors = self._priors[target.device.name]
        if priors.has_ended_search(target.workload.op):
            return False
        return sum(len(prior.observations) for prior in priors.nearest(target.workload)) < _HEAD_START

    def start(self, running: Running) -> None:
        # A large space takes a second to list, and many may start at once. Listing would disturb a CPU's timing.
        if self._kind == "cuda" and time.monotonic() - self._attended > _MOST_UNATTENDED:
            self._collect(seconds=0)
            self._hand_out()
        study, target = running.study, running.study.target
        cards = [card for card in self._cards if card.name == target.device.name]
        card = min(cards, key=lambda card: sum(each.card is card for each in self._pipelines))
        for kind in (self._kind,) if self._pool.builds_in_copies else (None, self._kind):
            self._pool.server_for(kind)  # they load side by side
        sent = SentTask.of(replace(target.task, device=card), switches_for(target.op))
        self._pipelines.append(pipeline := _Pipeline(running, study, card, sent))
        if self._kind == "cuda" and not self._pool.has_runner(card):
            warn_if_busy(card, workers=0)
            # It starts CUDA, and makes the inputs and the reference, while the space is listed and built.
            self._run(pipeline, [], partial(measure.measure, best_us=None))
        with timeline.span("open study", workload=target.entry.id):
            study.open()

    def step(self) -> None:
        self._hand_out()
        self._collect(POLL_SECONDS)

    def _hand_out(self) -> None:
        self._drop_ended()  # one that failed to open
        self._start_runners()
        for pipeline in self._pipelines:
            with pipeline.running.guarded():
                self._advance(pipeline)
        self._drop_ended()
        self._start_runners()
        if not self._is_timing_cpu():
            self._builds.start()
            self._use_idle_builders()
        self._attended = time.monotonic()

    def _collect(self, seconds: float) -> None:
        self._pool.poll(seconds)
        self._drop_ended()
        self._attended = time.monotonic()

    def stop(self) -> None:
        self._pool.end_workers()

    def _is_timing_cpu(self) -> bool:
        return self._kind == "cpu" and any(each.runner for each in self._pipelines)

    def _advance(self, pipeline: _Pipeline) -> None:
        running, study = pipeline.running, pipeline.study
        if not pipeline.in_finals:
            if running.seconds_left <= 0:
                pipeline.in_finals = pipeline.out_of_time = True
                self._builds.cancel(pipeline)
                pipeline.to_measure, pipeline.job_deadline = [], time.monotonic() + _GRACE_SECONDS
            elif not (pipeline.to_measure or pipeline.runner) and study.search.is_settled:
                pipeline.in_finals = True
                self._cancel(pipeline)
            elif not study.pending and not self._is_timing_cpu():
                self._ask(pipeline, running.affordable(self._builders * BATCH))
                pipeline.in_finals = not study.pending
        if pipeline.runner and time.monotonic() > pipeline.job_deadline:
            self._cancel(pipeline)
        if pipeline.in_finals and not (pipeline.to_measure or pipeline.runner or self._builds.has(pipeline)):
            self._start_finals(pipeline)

    def _use_idle_builders(self) -> None:
        """The model chooses worse with results outstanding, so it is asked early only if no study fills the gap."""
        for pipeline in self._pipelines:
            has_results_due = pipeline.to_measure or pipeline.untried
            if has_results_due or pipeline.in_finals or pipeline.refused_at == len(pipeline.study.trials):
                continue
            if self._builds.has(pipeline) and self._builds.idle >= ROUND // 2 and not pipeline.running.result:
                with pipeline.running.guarded():
                    self._ask(pipeline, self._builds.idle)
                self._builds.start()

    def _ask(self, pipeline: _Pipeline, count: int) -> None:
        study, target = pipeline.study, pipeline.study.target
        self._start_again(pipeline, study.doubt_about_inputs(has_ended=False))
        with timeline.span("ask", workload=target.entry.id, pending=len(study.pending)):
            priors = self._priors[target.device.name].nearest(target.workload)
            configs = study.ask(count, priors) if study.search.stop_reason is None else []
        pipeline.refused_at = None if configs else len(study.trials)
        for config in configs:
            if config_key(config) in target.built:
                pipeline.to_measure.append(config)
            else:
                self._build(pipeline, config)

    def _start_again(self, pipeline: _Pipeline, doubt: str | None) -> bool:
        """On the user's tensors alone."""
        if not pipeline.study.keep_all_tensors(doubt):
            return False
        self._cancel(pipeline)
        target = pipeline.study.target
        pipeline.sent = SentTask.of(replace(target.task, device=pipeline.card), switches_for(target.op))
        pipeline.untried, pipeline.in_finals = set(), False
        return True

    def _build(self, pipeline: _Pipeline, config: Config) -> None:
        target = pipeline.study.target

        def on_outcome(outcome: Outcome) -> None:
            with pipeline.running.guarded():
                if isinstance(outcome := _if_launchable(outcome, pipeline.card), Binary):
                    target.built[config_key(config)] = outcome
                    pipeline.to_measure += [config] * (not pipeline.in_finals)
                else:
                    trial = target.task.trial(config, outcome.program, outcome.status, None, outcome.message)
                    self._log(pipeline, replace(trial, features=dict(outcome.features)))

        request = target.task.request(config)
        self._builds.add(request, pipeline, target.options.build_timeout, on_outcome, is_safe=pipeline.in_finals)

    def _start_runners(self) -> None:
        for pipeline in self._pipelines:
            if pipeline.to_measure and not self._pool.is_running_on(pipeline.card):
                with pipeline.running.guarded():
                    self._measure(pipeline)

    def _measure(self, pipeline: _Pipeline) -> None:
        """Of the configs that run alike, one is measured and the others take its result."""
        study, target = pipeline.study, pipeline.study.target
        configs, pipeline.to_measure = pipeline.to_measure, []
        distinct: dict[tuple[str, str], Config] = {}
        for config in configs:
            binary = target.built[config_key(config)]
            if twin := study.twin_trial(config, binary):
                self._log(pipeline, *twin)
            elif distinct.setdefault((binary.program, target.launch_of(config)), config) is not config:
                pipeline.to_measure.append(config)
        if distinct:
            self._run(pipeline, list(distinct.values()), partial(measure.measure, best_us=study.best_us))

    def _start_finals(self, pipeline: _Pipeline) -> None:
        study, configs = pipeline.study, finals.finalists(pipeline.study)
        voters = finals.voters(study, configs)
        has_ended = bool(configs) and not pipeline.out_of_time
        self._priors[pipeline.card.name].share(study.target.workload, study.observations(), has_ended)
        # A voter never serves, so the binary that it was timed with will do, and it need not be traced again.
        to_find = configs + [each for each in voters if config_key(each) not in study.target.built]
        if not configs and pipeline.out_of_time:
            pipeline.running.end("skipped", "the time limit came before any config had passed")
        elif not configs:
            if not self._start_again(pipeline, study.doubt_about_inputs(has_ended=True)):
                pipeline.running.result = finals.no_winner(study)
        elif unbuilt := [each for each in to_find if each not in pipeline.rebuilt and not study.target.binary(each)]:
            pipeline.rebuilt += unbuilt
            for config in unbuilt:
                self._build(pipeline, config)
        elif not self._pool.is_running_on(pipeline.card):
            warn_if_busy(pipeline.card, workers=1)
            is_suspect = any(trial.status == "wrong" for trial in study.trials.values())
            job = partial(measure.time_finalists, logs=True, voters=len(voters), is_suspect=is_suspect)
            self._run(pipeline, configs + voters, job)

    def candidate(self, target: Target, config: Config) -> Candidate:
        return target.task.candidate(config, target.built[config_key(config)])

    def _run(self, pipeline: _Pipeline, configs: list[Config], job: partial[None]) -> None:
        def handle(event: Event) -> None:
            with pipeline.running.guarded():
                self._on_event(pipeline, event)

        target = pipeline.study.target
        pipeline.candidates = [self.candidate(target, config) for config in configs]
        pipeline.untried, pipeline.job_deadline = set(range(len(configs))), math.inf
        job = partial(job, sent=pipeline.sent, candidates=pipeline.candidates)
        pipeline.runner = self._pool.start(self._pool.runner(pipeline.card), job, handle)

    def _on_event(self, pipeline: _Pipeline, event: Event) -> None:
        match event:
            case Floor(time_us) if not pipeline.study.target.task.tensors:  # short lengths leave most bytes unread
                pipeline.study.search.floor_us = time_us
            case Tried(index, trial, is_outvoted):
                pipeline.untried.discard(index)
                self._tell(pipeline, trial, is_outvoted)
            case Timed():
                pipeline.timed = event
            case Done() | Lost() if pipeline.timed:
                pipeline.runner = None
                with timeline.span("store winner"):
                    result = finals.store_winner(
                        pipeline.study, pipeline.candidates, pipeline.timed, pipeline.out_of_time
                    )
                pipeline.running.result = result
            case Done() | Lost():
                pipeline.runner = None
                if isinstance(event, Lost):
                    self._blame(pipeline, event)
                if not pipeline.in_finals:  # there, the next step chooses the finalists again
                    pipeline.to_measure += [pipeline.candidates[index].config for index in sorted(pipeline.untried)]

    def _blame(self, pipeline: _Pipeline, lost: Lost) -> None:
        task = pipeline.study.target.task
        for index in pipeline.untried.intersection(lost.suspects):
            pipeline.untried.remove(index)
            config, binary = pipeline.candidates[index].config, pipeline.candidates[index].binary
            self._log(pipeline, task.trial(config, binary, lost.status, message=f"running it: {lost.message}"))
        if lost.suspects:
            return
        if lost.status != "memory":
            if lost.status != "machine" and self._start_again(pipeline, lost.message):  # the values may be to blame
                return
            pipeline.running.end("failed", f"the workload cannot be prepared: {lost.message}")
        elif pipeline.was_crowded:
            room = f"the free memory of {task.device.model}, with the copies that checking needs"
            pipeline.running.end("failed", f"the workload is too large for {room}: {lost.message}")
        pipeline.was_crowded = True  # other workloads' tensors may be to blame, and a new worker has none

    def _log(self, pipeline: _Pipeline, trial: Trial, is_outvoted: bool = False) -> None:
        """A trial that no runner has written."""
        pipeline.study.target.task.log.append(trial)
        self._tell(pipeline, trial, is_outvoted)

    def _tell(self, pipeline: _Pipeline, trial: Trial, is_outvoted: bool = False) -> None:
        study = pipeline.study
        study.tell(trial, is_outvoted)
        self._priors[pipeline.card.name].share(study.target.workload, study.observations())
        self._on_trial(trial)

    def _cancel(self, pipeline: _Pipeline) -> None:
        self._builds.cancel(pipeline)
        if pipeline.runner:
            self._pool.cancel(pipeline.runner)
        pipeline.to_measure, pipeline.runner = [], None

    def _drop_ended(self) -> None:
        for pipeline in [each for each in self._pipelines if each.running.result]:
            self._pipelines.remove(pipeline)
            self._cancel(pipeline)


def _if_launchable(outcome: Outcome, card: Device) -> Outcome:
    """Registers and static shared memory are known only once it is built. A refused launch would cost a runner."""
    if isinstance(outcome, Binary):
        try:
            require_launchable(outcome.descriptor.get("launches", ()), card)
        except LaunchError as error:
            return BuildFailure("build", str(error), outcome.program, error.features)
    return outcome
