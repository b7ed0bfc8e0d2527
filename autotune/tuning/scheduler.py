"""The loop of a tuning run, on this host or on a cluster: which study starts next, and how much time each may take."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from ..core.device import Device
from ..store import unfinished
from ..store.files import Lock
from .progress import Progress
from .results import TuningResult
from .shares import TimeShares
from .storage import SharedStorage
from .study import Study
from .target import Target

TOO_LATE = "the time limit came before its turn"
_LOOKAHEAD = 4  # times the studies under way; a large manifest is not gone through on every turn of the loop


@dataclass(eq=False)
class Running:
    """A study under way. Its executor ends it by setting `result`."""

    study: Study
    lock: Lock
    started: float
    deadline: float  # of the whole run
    share: float = 1.0  # of the time from its start until then
    result: TuningResult | None = None

    @property
    def seconds_left(self) -> float:
        """It passes its share rather than end with no winner, or with one that may be slower than the default."""
        share = self.share if self.study.has_baseline else 1
        return self.started + share * (self.deadline - self.started) - time.monotonic()

    def affordable(self, most: int) -> int:
        """How many configs to ask for, at its pace so far. Builds that its share cuts short are lost to all studies."""
        if self.deadline == math.inf:
            return most
        pace = len(self.study.new_trials) / (time.monotonic() - self.started)
        return min(max(int(pace * self.seconds_left), 1), most)

    def end(self, status: str, reason: str) -> None:
        self.result = self.result or self.study.result(status, reason=reason)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An op's own callback may raise, or the disk may fill: that fails one workload."""
        try:
            yield
        except Exception as error:
            self.end("failed", f"{type(error).__name__}: {error}")


class Executor(Protocol):
    """Where studies run."""

    def width(self, model: Device) -> int:
        """How many studies for this model of device may be under way at once."""

    def obstacle(self, model: Device) -> str | None:
        """Why none can run at all."""

    def should_wait(self, study: Study) -> bool: ...

    def start(self, running: Running) -> None: ...

    def step(self) -> None:
        """Does the work that is due, and waits a moment for its outcome."""

    def stop(self) -> None:
        """Gives up whatever is under way, and what it holds on a device."""


@dataclass
class Scheduler:
    executor: Executor
    deadline: float
    progress: Progress
    on_result: Callable[[Study, TuningResult], None]
    storage: SharedStorage | None = None
    share: float = 1.0  # of the time limit, where other hosts' workloads are to have the rest
    _unfinished: set[Target] = field(default_factory=set, init=False)

    def run(self, studies: Sequence[Study]) -> None:
        """Gives each study a result."""
        shares = TimeShares(studies) if self.deadline < math.inf else None
        models, self._unfinished = _models(studies), {study.target for study in studies}
        waiting, running = deque(shares.heaviest_first() if shares else studies), list[Running]()
        try:
            while waiting or running:
                for admitted in self._admit(waiting, running, sum(map(self.executor.width, models))):
                    running.append(admitted)
                    self._share_time(shares, waiting, running)
                    self._start(admitted)
                self._share_time(shares, waiting, running)  # they move as times are measured and as studies finish
                self.progress.show([each.study for each in running])
                if (waiting and not running) or not all(each.result for each in running):
                    self.executor.step()
                for each in list(running):
                    if each.result:
                        running.remove(each)
                        each.lock.release()
                        self._finish(each.study, each.result)
        finally:
            for each in running:
                each.lock.release()
            self.executor.stop()

    def _finish(self, study: Study, result: TuningResult) -> None:
        self._unfinished.discard(study.target)
        if result.status in ("tuned", "cached"):  # its winner names it
            unfinished.remove_note(study.target.task.log.path)
        self.on_result(study, result)

    def _admit(self, waiting: deque[Study], running: list[Running], width: int) -> Iterator[Running]:
        for _ in range(min(len(waiting), _LOOKAHEAD * max(width, 1))):
            if len(running) >= width > 0:
                return
            study, now = waiting.popleft(), time.monotonic()
            model, lock = study.target.device, study.target.lock()
            is_full = sum(each.study.target.device.name == model.name for each in running) >= self.executor.width(model)
            is_early = is_full or study.target.leader in self._unfinished
            if obstacle := self.executor.obstacle(model):
                self._finish(study, study.result("failed", reason=obstacle))
            elif now > self.deadline:
                self._finish(study, study.result("skipped", reason=TOO_LATE))
            elif is_early or self.executor.should_wait(study) or not lock.acquire(wait=False):  # held by another tuner
                waiting.append(study)
            else:
                yield Running(study, lock, now, self.deadline)

    def _start(self, running: Running) -> None:
        target = running.study.target
        with running.guarded():
            if self.storage:
                self.storage.exchange(target, takes=True)
            target.follow_leader()
            running.study.read_history()  # again, now that no other tuner can add to it
            running.result = running.study.cached()
            if running.result is None:
                unfinished.write_note(target.task.log.path, target.op, target.workload)
                self.executor.start(running)

    def _share_time(self, shares: TimeShares | None, waiting: deque[Study], running: list[Running]) -> None:
        if shares is None:
            return
        left = [*(each.study for each in running), *waiting]
        for model in _models(each.study for each in running):
            rivals = [study for study in left if study.target.device.name == model.name]
            parts = shares.among(rivals, self.executor.width(model))
            for each in running:
                each.share = self.share * parts[each.study] if each.study in parts else each.share


def _models(studies: Iterable[Study]) -> list[Device]:
    return list({study.target.device.name: study.target.device for study in studies}.values())
