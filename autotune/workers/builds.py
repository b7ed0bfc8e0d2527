"""Gets kernels built: in batches, on parallel builders, and so that one bad kernel costs no other.

A user's template may read anything in this process and does not pickle, so a copy of this process traces it, and a
builder is handed the program.
"""

from __future__ import annotations

import importlib
import math
import os
import pickle
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..backends import BACKENDS, callbacks
from ..backends.request import Request
from ..core.errors import CompilerMissingError
from ..core.text import headline
from ..definition import registry
from ..manifest.options import TuningOptions
from ..store.binaries import Binary
from ..store.programs import Programs
from ..store.trials import NO_PROGRAM, UNTRACED
from .events import Built, Done, Event, Failed, Lost, Traced, Unreadable
from .jobs import build as jobs
from .pool import WorkerPool
from .process import Worker

BATCH = 8  # kernels in one compiler run; more saves little, and holds back the first of them


class BuildFailure(NamedTuple):
    status: str  # as a trial's
    message: str
    program: str
    features: Mapping[str, float] = {}  # of one that cannot launch


Outcome = Binary | BuildFailure


@dataclass(eq=False)
class _Build:
    request: Request
    group: Hashable
    timeout: float
    on_outcome: Callable[[Outcome], None]
    pickled: bytes | None = None  # its program
    key: str | None = None  # of the program, once it is known
    is_suspect: bool = False  # of having ended a builder, so it is built alone
    needs_caller: bool = False  # no builder can load its program
    is_over: bool = False

    @property
    def needs_tracing(self) -> bool:
        return self.pickled is None and not registry.is_built_in(self.request.op)

    def finish(self, outcome: Outcome) -> None:
        if not self.is_over:
            self.is_over = True
            self.on_outcome(outcome)


class BuildQueue:
    def __init__(self, pool: WorkerPool, cache_dir: Path, builders: int) -> None:
        self._pool, self._cache_dir, self._builders = pool, cache_dir, builders
        self._name = uuid.uuid4().hex[:8]
        self._waiting: dict[Hashable, list[_Build]] = {}
        self._running: dict[Worker, list[_Build]] = {}
        self._copies_agree: dict[Hashable, bool] = {}  # with this process, by template and workload

    def add(
        self,
        request: Request,
        group: Hashable,
        timeout: float,
        on_outcome: Callable[[Outcome], None],
        is_safe: bool = False,
    ) -> None:
        """Kernels of one `group` may share a batch, so they must be for one architecture.

        A request that `is_safe` has been traced before, and is traced again in this process.
        """
        build = _Build(request, group, timeout, on_outcome)
        if is_safe and build.needs_tracing:
            _trace_here(build)
        if not build.is_over:
            self._waiting.setdefault(group, []).append(build)

    @property
    def idle(self) -> int:
        """The builders for which there is nothing to build."""
        return self._builders - len(self._running) - sum(map(len, self._waiting.values()))

    def has(self, group: Hashable) -> bool:
        return bool(self._waiting.get(group)) or any(batch[0].group == group for batch in self._running.values())

    def cancel(self, group: Hashable) -> None:
        self._waiting.pop(group, None)
        for worker in [worker for worker, batch in self._running.items() if batch[0].group == group]:
            for build in self._running.pop(worker):
                build.is_over = True
            self._pool.cancel(worker)

    def start(self) -> None:
        """Gives each free builder a batch."""
        for queue in list(self._waiting.values()):
            while (free := self._builders - len(self._running)) > 0 and (ready := self._ready(queue)):
                # Small batches cost more in all, so they are only for builders that would otherwise idle,
                # or that would wait for this one if it took more than its share.
                queued = sum(map(len, self._waiting.values()))
                share = math.ceil((queued + sum(map(len, self._running.values()))) / self._builders)
                batches = max(len(ready) * free // queued, math.ceil(len(ready) / min(share, BATCH)))
                # Dealt like cards, since neighbours are alike, and the slow ones should not share a batch.
                batch = [each for each in ready if each.is_suspect][:1] or ready[::batches]
                queue[:] = [each for each in queue if each not in batch]
                self._start(batch)

    def _ready(self, queue: list[_Build]) -> list[_Build]:
        """One whose program is being built waits for that binary."""
        under_way = {build.key for batch in self._running.values() for build in batch if not build.is_over}
        return [build for build in queue if build.key is None or build.key not in under_way]

    def _start(self, batch: list[_Build]) -> None:
        untraced = [build for build in batch if build.needs_tracing]
        try:
            self._running[self._start_tracing(untraced) if untraced else self._start_building(batch)] = batch
        except OSError as error:  # a large process may have no room for a copy
            if untraced:
                self._after_tracing(batch)
                return
            for build in batch:
                build.finish(BuildFailure("machine", f"no worker can be started: {error}", build.key or UNTRACED))

    def _start_tracing(self, untraced: list[_Build]) -> Worker:
        importlib.import_module("autotune.backends.elaborate")  # or each copy would import TileLang
        job = partial(jobs.trace, requests=[build.request for build in untraced], timeout=untraced[0].timeout)
        worker = self._pool.start_in_copy(job, lambda event: self._on_tracing(worker, untraced, event))
        return worker

    def _start_building(self, batch: list[_Build]) -> Worker:
        def handle(event: Event) -> None:
            self._on_building(worker, event)

        device = batch[0].request.device
        job = partial(jobs.build, device=device, cache_dir=self._cache_dir, timeout=batch[0].timeout, queue=self._name)
        # Callbacks that rewrite code cannot be sent either.
        if callbacks.are_registered(device.kind) or any(build.needs_caller for build in batch):
            worker = self._pool.start_in_copy(partial(job, kernels=[build.request for build in batch]), handle)
        elif self._pool.builds_in_copies:
            worker = self._pool.start_in_copy(partial(job, kernels=[build.pickled for build in batch]), handle)
        else:
            kernels = [build.pickled or _by_name(build.request) for build in batch]
            worker = self._pool.start(self._pool.builder(), partial(job, kernels=kernels), handle)
        return worker

    def _on_tracing(self, worker: Worker, untraced: list[_Build], event: Event) -> None:
        match event:
            case Traced(index, key, pickled) if self._copy_agrees(untraced[index].request, key):
                untraced[index].key, untraced[index].pickled = key, pickled
            case Lost(suspects=suspects):
                self._blame(self._running.pop(worker), [untraced[index] for index in suspects], event)
            case Done():
                self._after_tracing(self._running.pop(worker))

    def _after_tracing(self, batch: list[_Build]) -> None:
        for build in batch:
            if build.needs_tracing:
                _trace_here(build)
            if build.key:  # a fused op's template is built in, and its later calls should not import TileLang
                Programs(self._cache_dir).note(build.request, build.key)
        if left := [build for build in batch if not build.is_over]:
            self._start(left)

    def _copy_agrees(self, request: Request, key: str) -> bool:
        """A template that asks the card something may get another answer in a copy. One config of each shows that."""
        if (name := (request.template, request.workload.key, request.device)) not in self._copies_agree:
            try:
                self._copies_agree[name] = request.program.key == key
            except Exception:
                self._copies_agree[name] = False
        return self._copies_agree[name]

    def _on_building(self, worker: Worker, event: Event) -> None:
        batch = self._running[worker]
        match event:
            case Traced(index, key):
                batch[index].key = key
            case Built(index, binary):
                batch[index].finish(binary)
            case Failed(index, status, message, features):
                batch[index].finish(BuildFailure(status, message, batch[index].key or NO_PROGRAM, features))
            case Lost(suspects=suspects):
                self._blame(self._running.pop(worker), [batch[index] for index in suspects], event)
            case Unreadable(index):
                batch[index].needs_caller = True
            case Done():
                self._queue_again(self._running.pop(worker))

    def _blame(self, batch: list[_Build], suspects: list[_Build], lost: Lost) -> None:
        """A worker has died or hung. What it had not finished goes back in the queue, unless the culprit is known."""
        suspects = [build for build in suspects if not build.is_over] or [each for each in batch if not each.is_over]
        if len(suspects) == 1:
            suspects[0].finish(BuildFailure(lost.status, f"building it: {lost.message}", suspects[0].key or UNTRACED))
        for build in suspects:
            build.is_suspect = True
        self._queue_again(batch)

    def _queue_again(self, batch: list[_Build]) -> None:
        for build in (each for each in batch if not each.is_over):
            self._waiting.setdefault(build.group, []).append(build)


def _by_name(request: Request) -> jobs.BuiltInRequest:
    return jobs.BuiltInRequest(request.workload, request.config, request.device, request.outputs)


def _trace_here(build: _Build) -> None:
    """With no time limit. A copy has run its template, at least up to where that raised."""
    try:
        build.key, build.pickled = build.request.program.key, pickle.dumps(build.request.program)
    except Exception as error:
        failed = jobs.failure(0, error)
        build.finish(BuildFailure(failed.status, failed.message, NO_PROGRAM))


def build_all(
    pool: WorkerPool,
    requests: Iterable[Request],
    cache_dir: Path,
    outcomes: dict[Hashable, Outcome],
    options: TuningOptions,
) -> None:
    """Fills `outcomes` by `Request.name` as they come, so that an interrupted command can still report."""
    queue, groups = BuildQueue(pool, cache_dir, options.jobs or len(os.sched_getaffinity(0))), set()
    for name, request in {request.name: request for request in requests}.items():
        try:
            BACKENDS[request.device.kind].require_compiler()
        except CompilerMissingError as error:
            outcomes[name] = BuildFailure("machine", str(error), UNTRACED)
        else:
            groups.add(request.device.arch)
            queue.add(request, request.device.arch, options.build_timeout, partial(outcomes.__setitem__, name))
    while any(map(queue.has, groups)):
        queue.start()
        pool.poll()


def first_failure(requests: Iterable[Request], outcomes: dict[Hashable, Outcome]) -> str | None:
    failures = (each for request in requests if isinstance(each := outcomes.get(request.name), BuildFailure))
    return next((headline(failure.message) for failure in failures), None)


def fatal_among(pool: WorkerPool, calls: Sequence[Callable[[], object]], timeout: float) -> dict[int, str]:
    """Those of the calls that hang or crash, with the cause. They are tried in a copy of this process."""
    fatal: dict[int, str] = {}
    start = 0
    while start < len(calls):
        events: list[Event] = []
        pool.wait_for(pool.start_in_copy(partial(jobs.try_calls, calls=calls[start:], timeout=timeout), events.append))
        if not (isinstance(last := events[-1], Lost) and last.suspects):
            break
        fatal[start + last.suspects[0]] = last.message
        start += last.suspects[0] + 1
    return fatal
