"""Keeps one pool of builders, and a runner for each device, busy with several contests at once."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from ..core.device import Device
from ..core.errors import warn_once
from ..core.space import Config, config_key
from ..manifest.options import TuningOptions
from ..search.loop import ROUND
from ..search.surrogate import load_libraries
from ..store.files import Lock
from ..store.trials import UNTRACED
from ..workers.card import warn_if_busy
from ..workers.pool import Nurseries, Worker
from .contest import Contest
from .priors import Experience
from .results import TuningResult
from .shares import TimeShares
from .site import Listener

_BATCH = 8  # kernels in one compiler run; more saves little, and holds back the first of them
_HEAD_START = 40  # trials of an op's first workload before the others begin, so that they can learn from it
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Card:
    device: Device
    runner: Worker | None = None


@dataclass(eq=False)
class _Lane:
    """A contest under way, and its configs at each stage. All of its times are taken on one card."""

    contest: Contest
    card: _Card
    lock: Lock
    admitted: float
    deadline: float
    to_build: list[Config] = field(default_factory=list)
    to_build_alone: list[Config] = field(default_factory=list)
    to_measure: list[Config] = field(default_factory=list)
    in_finals: bool = False
    out_of_time: bool = False
    was_crowded: bool = False
    rebuilt: list[Config] = field(default_factory=list)


@dataclass(eq=False)
class _Job:
    kind: str
    lane: _Lane
    configs: list[Config]
    open: set[int]  # the configs that have no outcome yet
    programs: dict[int, str] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        devices: Sequence[Device],
        options: TuningOptions,
        nurseries: Nurseries,
        listener: Listener,
        deadline: float,
    ) -> None:
        self.options, self.nurseries, self.listener, self.deadline = options, nurseries, listener, deadline
        self.cards, self.kind = [_Card(device) for device in devices], devices[0].kind
        cores = len(os.sched_getaffinity(0))
        self.builders = options.jobs or (max(cores - len(devices), 1) if self.kind == "cuda" else cores)
        self.experiences: dict[str, Experience] = {}  # by device model
        self.waiting: deque[Contest] = deque()
        self.lanes: list[_Lane] = []
        self.jobs: dict[Worker, _Job] = {}
        self.idle_builders: list[Worker] = []
        self.shares: TimeShares | None = None
        self.share = 1.0

    def run(self, contests: Sequence[Contest], share: float = 1.0) -> None:
        self.waiting, self.share = deque(contests), share
        if self.deadline < math.inf:
            self.shares = TimeShares(contests)
            self.waiting = deque(self.shares.heaviest_first())
        for card in self.cards:
            warn_if_busy(card.device, workers=0)
        try:
            while self.waiting or self.lanes:
                self._admit()
                self._start_runners()
                for lane in list(self.lanes):
                    self._guarded(lane, self._advance)
                self._start_runners()
                self._start_builders()
                if self.options.sampler == "model" and self.kind == "cuda" and self.jobs:
                    load_libraries()  # while the first kernels are built, and not when builders wait for a round
                self.listener.on_tick([lane.contest for lane in self.lanes])
                if self.jobs or (self.waiting and not self.lanes):
                    wait([worker.connection for worker in self.jobs], _POLL_SECONDS)
                for worker, job in list(self.jobs.items()):
                    for kind, content in worker.events():
                        self._guarded(job.lane, lambda _: self._handle(worker, job, kind, content))  # noqa: B023
            for worker in {*self.jobs, *self.idle_builders, *(card.runner for card in self.cards if card.runner)}:
                if worker.alive:  # the nurseries may outlive this run, and a runner holds memory on its card
                    worker.end()
        finally:
            for lane in self.lanes:
                lane.lock.release()

    def _guarded(self, lane: _Lane, action: Callable[[_Lane], None]) -> None:
        """An op's own callback may raise, or the disk may fill: that fails one workload."""
        try:
            action(lane)
        except Exception as error:
            if lane in self.lanes:
                self._finish(lane, lane.contest.ended("failed", f"{type(error).__name__}: {error}"))

    def _admit(self) -> None:
        width = max(self.builders, 2 * len(self.cards))
        for _ in range(min(len(self.waiting), 4 * width)):
            if len(self.lanes) >= width:
                break
            contest = self.waiting.popleft()
            now = time.monotonic()
            lock = contest.winners.lock(contest.workload, contest.device)
            card = min((card for card in self.cards if card.device.name == contest.device.name), key=self._load)
            is_full = self._load(card) >= width / len(self.cards)  # a slow model must leave lanes for the others
            if now > self.deadline:
                self.listener.on_result(contest, contest.ended("skipped", "the time limit came before its turn"))
            elif is_full or self._should_learn_first(contest) or not lock.acquire(wait=False):  # held by another tuner
                self.waiting.append(contest)
            else:
                self.lanes.append(_Lane(contest, card, lock, now, self.deadline))
                self._guarded(self.lanes[-1], self._open)
        if self.shares:  # they move as times are measured and as other contests finish
            shares = self.shares.among([*(lane.contest for lane in self.lanes), *self.waiting], width)
            for lane in self.lanes:
                lane.deadline = lane.admitted + self.share * shares[lane.contest] * (self.deadline - lane.admitted)

    def _load(self, card: _Card) -> int:
        return sum(lane.card is card for lane in self.lanes)

    def _experience(self, contest: Contest) -> Experience:
        if contest.device.name not in self.experiences:
            self.experiences[contest.device.name] = Experience(contest.task.cache_dir, contest.device)
        return self.experiences[contest.device.name]

    def _should_learn_first(self, contest: Contest) -> bool:
        options = contest.options
        if not options.warm_start or options.sampler != "model" or self.deadline < math.inf:
            return False
        if contest.space.combinations <= options.trials:
            return False
        searching = (lane.contest for lane in self.lanes if not lane.in_finals)
        if not any(other.op is contest.op and other.device.name == contest.device.name for other in searching):
            return False
        priors = self._experience(contest).priors(contest.workload)
        return sum(len(prior.observations) for prior in priors) < _HEAD_START

    def _open(self, lane: _Lane) -> None:
        self.listener.on_open(lane.contest)
        if result := lane.contest.cached():
            self._finish(lane, result)
        else:
            lane.contest.open()
            if lane.card.runner is None and self.kind == "cuda":  # it starts CUDA while the first kernels are built
                self._start(self._runner(lane.card), "measure", lane, [], best_us=None)

    def _busy(self, lane: _Lane) -> bool:
        queued = lane.to_build or lane.to_build_alone or lane.to_measure
        return bool(queued) or any(job.lane is lane for job in self.jobs.values())

    def _cpu_is_timing(self) -> bool:
        return self.kind == "cpu" and any(card.runner in self.jobs for card in self.cards)

    def _advance(self, lane: _Lane) -> None:
        contest = lane.contest
        searching = not lane.in_finals
        # Past its share of the time a contest goes on only while it has nothing to show.
        if searching and time.monotonic() > (lane.deadline if contest.best_us else self.deadline):
            lane.in_finals = lane.out_of_time = True
            self._cancel(lane)
        elif searching and not contest.pending and not self._cpu_is_timing():
            # A whole round at a time: the model chooses worse with results outstanding, and other lanes fill the gap.
            self._ask(lane)
            if lane.to_build and self.waiting and self._idle_builders() >= ROUND // 2:  # to end a head start sooner
                self._ask(lane)
            lane.in_finals = not contest.pending
        if lane.in_finals and not self._busy(lane):
            finalists = contest.finalists()
            if not finalists:
                stopped = contest.ended("skipped", "the time limit came before any config had passed")
                self._finish(lane, stopped if lane.out_of_time else contest.no_winner())
            elif unbuilt := [
                config for config in finalists if config not in lane.rebuilt and not contest.binary(config)
            ]:
                lane.to_build += unbuilt
                lane.rebuilt += unbuilt
            elif lane.card.runner not in self.jobs:
                warn_if_busy(lane.card.device, workers=1)
                self._start(self._runner(lane.card), "finals", lane, finalists)

    def _ask(self, lane: _Lane) -> None:
        contest = lane.contest
        if contest.search.stop_reason is None:
            for config in contest.ask(self.builders * _BATCH, self._experience(contest).priors(contest.workload)):
                (lane.to_measure if config_key(config) in contest.built else lane.to_build).append(config)

    def _idle_builders(self) -> int:
        """Those that would have nothing to build, were each lane to take a round."""
        return self.builders - sum(max(len(lane.contest.pending), ROUND) for lane in self.lanes if not lane.in_finals)

    def _runner(self, card: _Card) -> Worker:
        if card.runner is None or not card.runner.usable():
            card.runner = self.nurseries.for_running(self.kind).fork()
        return card.runner

    def _start(self, worker: Worker, kind: str, lane: _Lane, configs: list[Config], **more: Any) -> None:
        if kind != "build":
            more["binaries"] = [lane.contest.built[config_key(config)] for config in configs]
        self.jobs[worker] = _Job(kind, lane, configs, set(range(len(configs))))
        worker.start(kind, task=replace(lane.contest.task, device=lane.card.device), configs=configs, **more)

    def _start_runners(self) -> None:
        for lane in self.lanes:
            if lane.to_measure and lane.card.runner not in self.jobs:
                configs, lane.to_measure = lane.to_measure, []
                self._start(self._runner(lane.card), "measure", lane, configs, best_us=lane.contest.best_us)

    def _start_builders(self) -> None:
        if self._cpu_is_timing():
            return
        for lane in self.lanes:
            while (free := self.builders - sum(job.kind == "build" for job in self.jobs.values())) > 0:
                if lane.to_build_alone:
                    configs = [lane.to_build_alone.pop()]
                elif lane.to_build:
                    # Small batches cost more in all, so they are only for builders that would otherwise idle.
                    queued = sum(len(each.to_build) for each in self.lanes)
                    batches = max(len(lane.to_build) * free // queued, math.ceil(len(lane.to_build) / _BATCH))
                    # Dealt like cards, since neighbours are alike, and the slow ones should not share a batch.
                    configs = lane.to_build[::batches]
                    del lane.to_build[::batches]
                else:
                    break
                self.idle_builders = [worker for worker in self.idle_builders if worker.usable()]
                worker = self.idle_builders.pop() if self.idle_builders else self.nurseries.for_building().fork()
                self._start(worker, "build", lane, configs)

    def _handle(self, worker: Worker, job: _Job, kind: str, content: Any) -> None:
        lane, contest = job.lane, job.lane.contest
        if kind == "traced":
            job.programs[content[0]] = content[1]
        elif kind == "built":
            job.open.discard(content[0])
            contest.on_built(job.configs[content[0]], content[1])
            if not lane.in_finals:
                lane.to_measure.append(job.configs[content[0]])
        elif kind == "trial":
            job.open.discard(content[0])
            self._tell(lane, content[1])
        elif kind == "floor":
            contest.search.floor_us = content
        elif kind == "warning":
            warn_once(content)
        elif kind == "finals":
            result = contest.crown(job.configs, content, lane.out_of_time)
            self._finish(lane, result, spare=worker)
        elif kind in ("done", "lost"):
            del self.jobs[worker]
            if worker.alive and content is not True:
                worker.end()
            elif worker.alive and job.kind == "build":
                self.idle_builders.append(worker)
            if kind == "lost":
                self._blame(job, worker.blamed, *content)
            if job.kind != "finals":
                (lane.to_build if job.kind == "build" else lane.to_measure).extend(
                    job.configs[i] for i in sorted(job.open)
                )

    def _tell(self, lane: _Lane, trial: Any) -> None:
        lane.contest.tell(trial)
        self._experience(lane.contest).share(lane.contest.workload, lane.contest.observations())
        self.listener.on_trial(trial)

    def _blame(self, job: _Job, blamed: list[int], status: str, message: str) -> None:
        lane, contest = job.lane, job.lane.contest
        if not blamed and status == "memory" and not lane.was_crowded:
            lane.was_crowded = True  # other workloads' tensors may be to blame, and a new worker has none
            return
        if not blamed:
            room = f"the free memory of {contest.device.model}"
            too_large = f"is too large for {room}, with the copies that checking needs"
            cause = too_large if status == "memory" else "cannot be prepared"
            self._finish(lane, contest.ended("failed", f"the workload {cause}: {message}"))
            return
        suspects = [job.configs[index] for index in blamed if index in job.open]
        job.open -= set(blamed)
        if len(suspects) > 1:
            lane.to_build_alone += suspects
        elif suspects:
            stage, tried = "running", contest.built.get(config_key(suspects[0]), UNTRACED)
            if job.kind == "build":
                stage, tried = "building", job.programs.get(job.configs.index(suspects[0]), UNTRACED)
            trial = contest.task.trial(suspects[0], tried, status, message=f"{stage} it: {message}")
            contest.task.log.append(trial)
            self._tell(lane, trial)

    def _cancel(self, lane: _Lane, spare: Worker | None = None) -> None:
        lane.to_build, lane.to_build_alone, lane.to_measure = [], [], []
        for worker, job in list(self.jobs.items()):
            if job.lane is lane and worker is not spare:
                del self.jobs[worker]
                worker.end()

    def _finish(self, lane: _Lane, result: TuningResult, spare: Worker | None = None) -> None:
        if lane in self.lanes:
            self.lanes.remove(lane)
            self._cancel(lane, spare)
            lane.lock.release()
            self.listener.on_result(lane.contest, result)
