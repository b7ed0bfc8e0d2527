"""Builds and checks kernels while the user's program runs on. One thread drives the workers.

A call must not be held up or disturbed, so the thread runs as little of an op's code as it can, and none of CUDA's.
Its fork servers end with it, and take their workers and temporary files along, however the process ends.
"""

from __future__ import annotations

import atexit
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..checking import switches
from ..core.device import Device
from ..core.errors import AutotuneError, BuildError, MachineError
from ..core.workload import digest
from ..definition import registry
from ..runtime import kernels
from ..runtime.background import Job, jobs
from ..store.binaries import Binaries, Binary
from ..store.files import Lock
from ..store.trials import PASSING_FAULTS
from .builds import BuildQueue, Outcome
from .events import Done, Event, Lost
from .jobs import background as in_worker
from .pool import Handler, WorkerPool
from .pool import Job as WorkerJob
from .process import ForkServer, Worker
from .prover import RUN_SECONDS, outcome_of
from .room import Room, room_on
from .sending import SentTask
from .task import Candidate, Task

IDLE_SECONDS = 30.0  # for which the servers stay, since new shapes and next candidates come in a row
_MOST_BUILDERS = 16  # a container may show far more cores than it has memory for
_MOST_LOCKS = 128  # each is an open file
_PATIENCE = 10  # a worker may get that much less of a core than a caller's would
_BUILD_SECONDS = 300.0
_EXIT_SECONDS = 10.0


@dataclass(eq=False)
class _Work:
    """A job, with all that had to be read on the caller's thread."""

    job: Job
    store: Binaries
    task: Task
    sent: SentTask
    room: Room | None
    binary: Binary | None = None
    lock: Lock | None = None  # held while a worker has it, so that no other process repeats the work
    is_over: bool = False
    failure: AutotuneError | None = None

    @property
    def is_runnable(self) -> bool:
        return not self.is_over and (self.job.is_awaited or not self.job.is_parked)

    def claim(self, lock: Lock) -> bool:
        self.lock = lock if lock.acquire(wait=False) else None
        return self.lock is not None

    def release(self) -> None:
        if self.lock:
            self.lock.release()
        self.lock = None

    def end(self, failure: AutotuneError | None = None) -> None:
        self.release()
        self.is_over, self.failure = True, failure

    @contextmanager
    def ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.end(error if isinstance(error, BuildError) else None)


class LowPriorityPool(WorkerPool):
    def server_for(self, kind: str | None = None) -> ForkServer:
        server = super().server_for(kind)
        in_worker.lower_priority(server.pid)
        return server

    def start(self, worker: Worker, job: WorkerJob, handler: Handler) -> Worker:
        return super().start(worker, partial(in_worker.at_low_priority, job=job), handler)

    def start_in_copy(self, job: WorkerJob, handler: Handler) -> Worker:
        return super().start_in_copy(partial(in_worker.at_low_priority, job=job), handler)

    def close(self) -> None:
        """The servers go first: one that is still importing would not answer for seconds."""
        for server in self._servers.values():
            server.close()
        super().close()


class _Turn:
    """The work on one cache. Of a host's processes one has the turn, so ranks share its builders and its runner."""

    def __init__(self, pool: WorkerPool, cache_dir: Path, lock: Lock) -> None:
        self.cache_dir, self._pool, self._lock = cache_dir, pool, lock
        self._builds = BuildQueue(pool, cache_dir, min(len(os.sched_getaffinity(0)), _MOST_BUILDERS))
        self._needs_builder = self._has_asked = self._can_build = False
        self._runner: tuple[Worker, _Work] | None = None  # and the work that it has, or had last

    def step(self, works: list[_Work]) -> None:
        claimed = sum(work.lock is not None for work in works)
        for work in [each for each in works if not (each.binary or each.lock)][: max(_MOST_LOCKS - claimed, 0)]:
            with work.ending_on_error():
                self._build(work)
        if self._can_build:
            self._builds.start()
        elif self._needs_builder and not self._has_asked:
            # The step's other kernels arrive while the server starts, and can then share batches.
            self._has_asked = True
            self._pool.start(self._pool.builder(), in_worker.answer, self._on_answer)
            self._pool.server_for(works[0].job.request.device.kind)  # the runner's
        for room in {work.room for work in works if work.room}:
            room.look()
        self._spare_memory()
        built = sorted((each for each in works if each.binary), key=lambda each: not each.job.is_awaited)
        for work in built:
            if work.is_runnable and not (self._runner and self._pool.is_busy(self._runner[0])):
                with work.ending_on_error():
                    self._check(work)

    def end(self) -> None:
        self._pool.end_workers()
        self._lock.release()

    def _build(self, work: _Work) -> None:
        request, store = work.job.request, work.store
        if not work.claim(kernels.build_lock(request, store)):
            return
        if store.programs.may_be_stored(request) and (binary := store.find(request)):
            self._on_built(work, binary)
            return
        self._builds.add(request, request.device.arch, _PATIENCE * _BUILD_SECONDS, partial(self._on_built, work), True)
        self._needs_builder = True

    def _on_answer(self, event: Event) -> None:
        self._can_build = True

    def _on_built(self, work: _Work, outcome: Outcome) -> None:
        job, request = work.job, work.job.request
        work.release()
        with work.ending_on_error():
            if not isinstance(outcome, Binary):
                raise (MachineError if outcome.status in PASSING_FAULTS else BuildError)(outcome.message)
            if registry.is_built_in(request.op):
                work.store.programs.assume(request, outcome.program)
            work.store.programs.of(request)
            work.binary = outcome
            is_barred = outcome.descriptor.get("grid_barrier") and not job.allows_grid_barriers
            if is_barred or job.evidence.is_proved(request, outcome, job.winner):
                work.end()

    def _check(self, work: _Work) -> None:
        job, binary, room = work.job, work.binary, None if work.job.is_awaited else work.room
        assert binary is not None
        if room and not room.is_steady:
            return
        if not work.claim(job.evidence.check_lock(job.request, binary)):
            return
        if job.evidence.is_proved(job.request, binary, job.winner):  # by another process
            work.end()
        elif room and not room.fits(work.task):
            work.release()
            jobs.park(job)
        else:
            candidate = work.task.candidate(job.request.config, binary)
            most_bytes = room.spare_bytes if room else None
            check = partial(in_worker.check, sent=work.sent, candidate=candidate, most_bytes=most_bytes)
            handler = partial(self._on_checking, work, candidate, job.is_awaited, [])
            self._runner = self._pool.start(self._runner_for(job.request.device), check, handler), work

    def _runner_for(self, device: Device) -> Worker:
        if self._runner and not self._pool.has_runner(device):
            self._pool.cancel(self._runner[0])  # that of another card
        return self._pool.runner(device)

    def _spare_memory(self) -> None:
        """If the program has begun to take more of its card, the runner gives all of its own back."""
        if self._runner is None:
            return
        worker, work = self._runner
        if work.room and not (work.job.is_awaited or work.room.is_steady):
            self._pool.cancel(worker)
            work.release()
            self._runner = None

    def _on_checking(
        self, work: _Work, candidate: Candidate, had_all_memory: bool, events: list[Event], event: Event
    ) -> None:
        events.append(event)
        if not isinstance(event, Done | Lost):
            return
        job, (status, message) = work.job, outcome_of(events)
        with work.ending_on_error():
            if status == "memory" and not had_all_memory:
                work.release()
                if not job.is_awaited:
                    jobs.park(job)
                return
            if status != "memory":  # else the caller tries again, once it has freed what PyTorch has cached
                job.evidence.record(job.request, candidate.binary, status, message, candidate.sizes)
                job.evidence.conclude(job.request, candidate.binary, status, message)
            work.end()


class _Background:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # of the three below
        self._works: list[_Work] = []
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self.working = threading.RLock()
        """A fork waits for it, since a copy of a lock or a pipe that the thread is just opening would stay open."""

    def prepare(self, job: Job) -> None:
        """Returns at once."""
        request, device = job.request, job.request.device
        store = kernels.writable(job.evidence.binaries)
        seconds = RUN_SECONDS * (_PATIENCE if device.kind == "cpu" else 1)
        task = Task.of(request.op, request.workload, device, store.cache_dir, None, seconds)
        try:
            sent = SentTask.of(task, switches.read(), is_timed=False)
        except Exception:
            jobs.finish(job)
            return
        work = _Work(job, store, task, sent, room_on(device))
        with self._lock:
            self._works.append(work)
        self.resume()

    def resume(self) -> None:
        with self._lock:
            if self._thread is None and not self._is_closed:
                thread = threading.Thread(target=self._run, name="autotune-background", daemon=True)
                with suppress(RuntimeError):  # the interpreter is shutting down, or may have no more threads
                    thread.start()
                    self._thread = thread
            if self._thread is None:
                self._abandon()

    def _run(self) -> None:
        pool, turn, last_busy = LowPriorityPool(), None, time.monotonic()
        try:
            while not self._is_closed:
                with self.working:
                    pool.poll(0)
                    turn = self._step(pool, turn)
                with self._lock:
                    if any(work.is_runnable for work in self._works):
                        last_busy = time.monotonic()
                    elif turn is None and time.monotonic() - last_busy > IDLE_SECONDS:
                        self._thread = None
                        return
                pool.wait_for_events()
        except AutotuneError:  # a server has died, and has said why
            pass
        finally:
            with self.working:
                pool.close()
                if turn:
                    turn.end()
                with self._lock:
                    if self._thread is threading.current_thread():
                        self._thread = None
                        self._abandon()

    def _step(self, pool: WorkerPool, turn: _Turn | None) -> _Turn | None:
        def runnable(cache_dir: Path) -> list[_Work]:
            return [work for work in self._works if work.is_runnable and work.store.cache_dir == cache_dir]

        for store in {work.store.cache_dir: work.store for work in self._works if work.is_runnable}.values():
            if turn is None and (lock := store.lock(f"background-{digest(socket.gethostname())}")).acquire(wait=False):
                turn = _Turn(pool, store.cache_dir, lock)
        if turn:
            turn.step(runnable(turn.cache_dir))
            if not runnable(turn.cache_dir):
                turn.end()  # first, so that whoever waits finds the card's memory free
                turn = None
        with self._lock:
            ended = [work for work in self._works if work.is_over]
            self._works = [work for work in self._works if not work.is_over]
        for work in ended:
            jobs.finish(work.job, work.failure)
        return turn

    def _abandon(self) -> None:
        while self._works:
            work = self._works.pop()
            work.release()
            jobs.abandon(work.job)

    def close(self) -> None:
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread:
            thread.join(_EXIT_SECONDS)


background = _Background()
atexit.register(background.close)
os.register_at_fork(
    before=lambda: background.working.acquire(),
    after_in_parent=lambda: background.working.release(),
    after_in_child=background.__init__,  # type: ignore[misc]  # the parent's thread and workers are not the child's
)
