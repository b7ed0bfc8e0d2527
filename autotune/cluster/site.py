"""The driver's side of a run: it submits workloads to Ray, and stores what comes back."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue

from ..core.device import Device
from ..core.errors import AutotuneError, warn_once
from ..core.workload import Workload
from ..definition.op import Op
from ..manifest.options import TuningOptions
from ..store.files import Lock
from ..tuning.contest import Contest
from ..tuning.results import TuningResult
from ..tuning.shares import TimeShares
from ..tuning.site import Listener
from . import tasks
from .code import Code, origin_of
from .nodes import Node, Survey, among, cause_of, living
from .parcels import history_of, unpack

_POLL_SECONDS, _PATIENCE_SECONDS = 0.2, 30.0
_MOST_LOSSES = 3  # of one workload, which may itself be what kills its workers
_tickets = itertools.count()
# Ray would repeat a lost task with its first arguments. Ours is submitted again with the trials that it had finished.
_tune = ray.remote(max_retries=0, max_calls=0)(tasks.tune)


class Cluster:
    def __init__(self, device: Any, threads: int | None) -> None:
        self._survey, self._code = Survey(device, threads), Code()

    @property
    def devices(self) -> list[Device]:
        return [node.cards[0] for node in self._survey.nodes]

    def send(self, ops: Mapping[Op, Workload]) -> None:
        """Each op comes with one of its workloads. Nodes on which the ops come out differently are left out."""
        self._code = Code.of(ops)
        self._survey.check_code(self._code, ops)

    def search(self, contests: Sequence[Contest], options: TuningOptions, deadline: float, listener: Listener) -> None:
        try:
            _Search(self._survey.nodes, self._code, contests, deadline, listener).run()
        except (RayError, ConnectionError) as error:
            raise AutotuneError(f"the Ray cluster has failed; the next run goes on from here: {error}") from None


@dataclass(frozen=True, eq=False)
class _Submitted:
    contest: Contest
    lock: Lock
    reference: Any
    when: float


class _Search:
    """There is one task for each device at a time, so that later workloads can learn from earlier ones."""

    def __init__(
        self, nodes: Sequence[Node], code: Code, contests: Sequence[Contest], deadline: float, listener: Listener
    ) -> None:
        self.nodes, self.code, self.deadline, self.listener = nodes, ray.put(code), deadline, listener
        self.shares = TimeShares(contests) if deadline < math.inf else None
        self.waiting = deque(self.shares.heaviest_first() if self.shares else contests)
        self.submitted: dict[int, _Submitted] = {}
        self.started: set[int] = set()
        self.losses: Counter[Contest] = Counter()
        here = among([ray.get_runtime_context().get_node_id()])  # a worker's node may be lost
        self.messages = Queue(actor_options={"num_cpus": 0, "label_selector": here})

    def run(self) -> None:
        try:
            while self.waiting or self.submitted:
                alive = {node.id for node in living()}
                self.nodes = [node for node in self.nodes if node.id in alive]
                self._submit_waiting()
                references = [each.reference for each in self.submitted.values()]
                ready, _ = ray.wait(references, timeout=_POLL_SECONDS)
                if self.waiting and not references:
                    time.sleep(_POLL_SECONDS)
                self._read_messages()  # after the wait, so that a task's trials come before its outcome
                for ticket, each in list(self.submitted.items()):
                    if each.reference in ready:
                        self._collect(ticket)
                    elif ticket not in self.started:
                        self._watch_queued(ticket)
                self.listener.on_tick([each.contest for each in self.submitted.values()])
        finally:
            for each in self.submitted.values():
                each.lock.release()

    def _nodes_for(self, contest: Contest) -> list[Node]:
        return [node for node in self.nodes if node.cards[0].name == contest.device.name]

    def _slots(self, contest: Contest) -> int:
        return sum(node.gpus if contest.device.kind == "cuda" else 1 for node in self._nodes_for(contest))

    def _hopeless(self, contest: Contest) -> TuningResult | None:
        if not self._nodes_for(contest):
            return contest.ended("failed", f"the cluster has lost every {contest.device.model}; its trials are kept")
        if time.monotonic() > self.deadline:
            return contest.ended("skipped", "the time limit came before its turn")
        return None

    def _submit_waiting(self) -> None:
        busy = Counter(each.contest.device.name for each in self.submitted.values())
        full: set[str] = set()
        for _ in range(len(self.waiting)):
            contest = self.waiting.popleft()
            model = contest.device.name
            if model in full:
                self.waiting.append(contest)
            elif result := self._hopeless(contest):
                self.listener.on_result(contest, result)
            elif busy[model] >= self._slots(contest):
                full.add(model)
                self.waiting.append(contest)
            elif not (lock := contest.winners.lock(contest.workload, contest.device)).acquire(wait=False):
                self.waiting.append(contest)  # another tuner has it
            else:
                busy[model] += self._submit(contest, lock)

    def _submit(self, contest: Contest, lock: Lock) -> bool:
        try:
            self.listener.on_open(contest)
            if (result := contest.cached()) is None:
                contest.adopt_trials()
                ticket = next(_tickets)
                self.submitted[ticket] = _Submitted(contest, lock, self._task(ticket, contest), time.monotonic())
                return True
        except Exception as error:  # from the op's own callbacks, or a full disk
            result = contest.ended("failed", f"{type(error).__name__}: {error}")
        lock.release()
        self.listener.on_result(contest, result)
        return False

    def _task(self, ticket: int, contest: Contest) -> Any:
        nodes, gpus = self._nodes_for(contest), int(contest.device.kind == "cuda")
        cpus = min(node.cpus // node.gpus if gpus else node.cpus for node in nodes)
        options = contest.options.model_copy(update={"jobs": contest.options.jobs or max(cpus - gpus, 1)})
        share = 1.0
        if self.shares:
            unfinished = [contest, *self.waiting, *(each.contest for each in self.submitted.values())]
            rivals = [each for each in unfinished if each.device.name == contest.device.name]
            share = self.shares.among(rivals, self._slots(contest))[contest]
            options = options.model_copy(update={"time_limit": max(self.deadline - time.monotonic(), _POLL_SECONDS)})
        entry = replace(contest.entry, op=None, tuning={})  # type: ignore[arg-type]
        history = history_of(contest)
        assignment = tasks.Assignment(ticket, origin_of(contest.op), entry, contest.device, options, share, history)
        placed = _tune.options(num_cpus=cpus, num_gpus=gpus, label_selector=among(node.id for node in nodes))
        return placed.remote(self.code, assignment, self.messages)

    def _read_messages(self) -> None:
        for ticket, trial in self.messages.get_nowait_batch(self.messages.size()):
            self.started.add(ticket)
            if trial is not None and ticket in self.submitted:
                contest = self.submitted[ticket].contest
                contest.task.log.append(trial)
                contest.count(trial)
                self.listener.on_trial(trial)

    def _watch_queued(self, ticket: int) -> None:
        each = self.submitted[ticket]
        if result := self._hopeless(each.contest):
            ray.cancel(each.reference, force=True)
            self.submitted.pop(ticket).lock.release()
            self.listener.on_result(each.contest, result)
        elif time.monotonic() - each.when > _PATIENCE_SECONDS:
            warn_once(f"waiting for a free {each.contest.device.model}; other jobs on the cluster may hold them")

    def _collect(self, ticket: int) -> None:
        each = self.submitted.pop(ticket)
        contest, result = each.contest, None
        try:
            result = _store(contest, ray.get(each.reference))
        except RayTaskError as error:
            result = contest.ended("failed", f"on its worker: {cause_of(error)}")
        except RayError as error:
            self.losses[contest] += 1
            if self.losses[contest] < _MOST_LOSSES:
                warn_once(f"the worker of {contest.op.name} {contest.entry.id} was lost; it goes on from its trials")
                self.waiting.appendleft(contest)
            else:
                result = contest.ended("failed", f"its worker was lost {_MOST_LOSSES} times: {cause_of(error)}")
        except OSError as error:
            result = contest.ended("failed", f"{type(error).__name__}: {error}")
        finally:
            each.lock.release()
        if result:
            self.listener.on_result(contest, result)


def _store(contest: Contest, outcome: tasks.Outcome) -> TuningResult:
    """The worker began with our winner, and we hold the lock, so its verdict replaces ours."""
    for warning in outcome.warnings:
        warn_once(warning)
    unpack(outcome.binaries, contest.task.cache_dir)
    if outcome.has_rejected:
        contest.reject_incumbent()
    if outcome.winner and outcome.winner != contest.incumbent:
        if outcome.winner.program and contest.program_of(outcome.winner.config) not in (None, outcome.winner.program):
            return contest.ended("failed", "its template traces to another program on the worker than here")
        contest.store(outcome.winner)
    counted = contest.ended(outcome.result.status, None)  # lost tasks' trials are this run's too
    return replace(outcome.result, trials_run=counted.trials_run, failures=counted.failures)
