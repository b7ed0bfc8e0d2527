"""The driver's side of a run: it submits studies to Ray, and stores what comes back."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue

from ..core.device import Device
from ..core.errors import AutotuneError, warn_once
from ..core.workload import Workload
from ..definition.op import Op
from ..manifest.tensor_files import TensorFile
from ..tuning.finals import reject_incumbent
from ..tuning.results import TuningResult
from ..tuning.scheduler import TOO_LATE, Running
from ..tuning.study import Study
from ..workers.pool import POLL_SECONDS
from . import tasks
from .cache_files import history_of, unpack
from .code import Code, origin_of
from .nodes import Node, UsableNodes, among, cause_of, living

_PATIENCE_SECONDS = 30.0
_MOST_LOSSES = 3  # of one workload, which may itself be what kills its workers
_tickets = itertools.count()
# Ray would repeat a lost task with its first arguments. Ours is submitted again with the trials that it had finished.
_tune = ray.remote(max_retries=0, max_calls=0)(tasks.tune)


@dataclass(eq=False)
class _Submitted:
    running: Running
    reference: Any
    when: float
    has_started: bool = False


class RayExecutor:
    """There is one task for each device at a time, so that later workloads can learn from earlier ones."""

    def __init__(self, device: Any, threads: int | None) -> None:
        self._usable = UsableNodes(device, threads)
        self._code: Any = None
        self._submitted: dict[int, _Submitted] = {}
        self._losses: Counter[Study] = Counter()

    @property
    def devices(self) -> list[Device]:
        return [node.cards[0] for node in self._usable.nodes]

    def send(self, ops: Mapping[Op, Workload]) -> None:
        """Each op comes with one of its workloads. Nodes on which the ops come out differently are left out."""
        self._usable.check_code(code := Code.of(ops), ops)
        self._code = ray.put(code)

    def width(self, model: Device) -> int:
        return sum(node.gpus if model.kind == "cuda" else 1 for node in self._nodes_with(model))

    def obstacle(self, model: Device) -> str | None:
        return None if self._nodes_with(model) else f"the cluster has lost every {model.model}; its trials are kept"

    def should_wait(self, study: Study) -> bool:
        return False

    def start(self, running: Running) -> None:
        target, ticket = running.study.target, next(_tickets)
        running.study.history.log_adopted()
        nodes, gpus = self._nodes_with(target.device), int(target.device.kind == "cuda")
        cpus = min(node.cpus // node.gpus if gpus else node.cpus for node in nodes)
        changes: dict[str, Any] = {"jobs": target.options.jobs or max(cpus - gpus, 1)}
        if running.deadline < math.inf:
            changes["time_limit"] = max(running.deadline - time.monotonic(), POLL_SECONDS)
        entry = replace(target.entry, op=None, tuning={})  # type: ignore[arg-type]
        options = target.options.model_copy(update=changes)
        tensors = entry.tensors.path.read_bytes() if isinstance(entry.tensors, TensorFile) else None
        remote = tasks.RemoteStudy(
            ticket, origin_of(target.op), entry, target.device, options, running.share, history_of(target), tensors
        )
        placed = _tune.options(num_cpus=cpus, num_gpus=gpus, label_selector=among(node.id for node in nodes))
        reference = placed.remote(self._code, remote, self._messages)
        self._submitted[ticket] = _Submitted(running, reference, time.monotonic())

    def step(self) -> None:
        try:
            ready, _ = ray.wait([each.reference for each in self._submitted.values()], timeout=POLL_SECONDS)
            if not self._submitted:
                time.sleep(POLL_SECONDS)
            self._read_messages()  # after the wait, so that a task's trials come before its outcome
            alive = {node.id for node in living()}
            self._usable.nodes = [node for node in self._usable.nodes if node.id in alive]
            for ticket, each in list(self._submitted.items()):
                if each.reference in ready:
                    del self._submitted[ticket]
                    with each.running.guarded():
                        self._collect(each)
                elif not each.has_started:
                    self._watch_queued(ticket, each)
        except (RayError, ConnectionError) as error:
            raise AutotuneError(f"the Ray cluster has failed; the next run goes on from here: {error}") from None

    def stop(self) -> None:
        self._submitted.clear()  # Ray ends a driver's tasks when it disconnects

    @cached_property
    def _messages(self) -> Queue:
        here = among([ray.get_runtime_context().get_node_id()])  # a worker's node may be lost
        return Queue(actor_options={"num_cpus": 0, "label_selector": here})

    def _nodes_with(self, model: Device) -> list[Node]:
        return [node for node in self._usable.nodes if node.cards[0].name == model.name]

    def _read_messages(self) -> None:
        for ticket, trial in self._messages.get_nowait_batch(self._messages.size()):
            if each := self._submitted.get(ticket):
                each.has_started = True
                if trial is not None:
                    each.running.study.target.task.log.append(trial)
                    each.running.study.count(trial)

    def _end_if_hopeless(self, running: Running) -> bool:
        if obstacle := self.obstacle(running.study.target.device):
            running.end("failed", obstacle)
        elif time.monotonic() > running.deadline:
            running.end("skipped", TOO_LATE)
        return running.result is not None

    def _watch_queued(self, ticket: int, each: _Submitted) -> None:
        if self._end_if_hopeless(each.running):
            ray.cancel(self._submitted.pop(ticket).reference, force=True)
        elif time.monotonic() - each.when > _PATIENCE_SECONDS:
            model = each.running.study.target.device.model
            warn_once(f"waiting for a free {model}; other jobs on the cluster may hold them")

    def _collect(self, each: _Submitted) -> None:
        running, study = each.running, each.running.study
        try:
            running.result = _store(study, ray.get(each.reference))
        except RayTaskError as error:
            running.end("failed", f"on its worker: {cause_of(error)}")
        except RayError as error:
            self._losses[study] += 1
            if self._losses[study] >= _MOST_LOSSES:
                running.end("failed", f"its worker was lost {_MOST_LOSSES} times: {cause_of(error)}")
            elif not self._end_if_hopeless(running):
                name = f"{study.target.op.name} {study.target.entry.id}"
                warn_once(f"the worker of {name} was lost; it goes on from its trials")
                self.start(running)


def _store(study: Study, outcome: tasks.Outcome) -> TuningResult:
    """The worker began with our winner, and we hold the lock, so its verdict replaces ours."""
    target, winner = study.target, outcome.winner
    for warning in outcome.warnings:
        warn_once(warning)
    unpack(outcome.binaries, target.cache_dir)
    if outcome.has_rejected:
        reject_incumbent(study)
    if winner and winner != study.incumbent:
        if winner.program and target.program_of(winner.config) not in (None, winner.program):
            return study.result("failed", reason="its template traces to another program on the worker than here")
        target.save(winner, study.incumbent)
    counted = study.result(outcome.result.status)  # lost tasks' trials are this run's too
    return replace(outcome.result, trials_run=counted.trials_run, failures=counted.failures)
