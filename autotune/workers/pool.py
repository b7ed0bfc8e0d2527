"""The workers of one command, and the one loop over their events."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

from ..core import timeline
from ..core.environment import WORKER_TEMP
from ..core.errors import AutotuneError, warn_once
from .events import Done, Event, Lost, Warned
from .process import ForkServer, Worker, fork_caller

if TYPE_CHECKING:
    from ..core.device import Device
    from .reporter import Reporter

Job = Callable[["Reporter"], None]
"""A function of `jobs/`, with all but its first argument bound by `functools.partial`."""
Handler = Callable[[Event], None]

POLL_SECONDS = 0.2
_FOR_BUILDERS = ("autotune.backends.building", "autotune.backends.elaborate", "autotune.ops")


class WorkerPool:
    """Workers are forked when they are first needed, and used again while they stay sound."""

    builds_in_copies = False  # of the caller, and not in forks of a server that must first import TileLang

    def __init__(self, builds: bool = True, outlives_thread: bool = False) -> None:
        self._builds, self._outlives_thread = builds, outlives_thread
        self._servers: dict[tuple[str, ...], ForkServer] = {}
        self._builders: list[Worker] = []
        self._runners: dict[str, Worker] = {}  # by device
        self._spares: dict[str, Worker] = {}  # runners that have had no job, by kind of device
        self._handlers: dict[Worker, Handler] = {}  # of those that have a job

    def server_for(self, kind: str | None = None) -> ForkServer:
        """That of the builders, or of a kind of device. Importing TileLang may touch CUDA, so cards have their own."""
        preload = ("tvm_ffi",) if kind == "cuda" else _FOR_BUILDERS * self._builds
        if preload not in self._servers:
            self._servers[preload] = ForkServer(*preload, outlives_thread=self._outlives_thread)
        return self._servers[preload]

    def warm_up(self, kind: str) -> None:
        """Has the first runner load what it will need while the caller does the same."""
        self.server_for()
        if kind not in self._spares:
            self._spares[kind] = self.server_for(kind).fork()
            self._spares[kind].send(kind)

    def builder(self) -> Worker:
        """One that is idle."""
        self._builders = [worker for worker in self._builders if self.is_busy(worker) or worker.usable()]
        if all(map(self.is_busy, self._builders)):
            self._builders.append(self.server_for().fork())
        return next(worker for worker in self._builders if not self.is_busy(worker))

    def runner(self, device: Device) -> Worker:
        """A device has one, which does all of its checking and timing."""
        worker = self._runners.get(device.uuid)
        if worker is None or not (self.is_busy(worker) or worker.usable()):
            spare = self._spares.pop(device.kind, None)
            worker = spare if spare and spare.usable() else self.server_for(device.kind).fork()
            self._runners[device.uuid] = worker
        return worker

    def has_runner(self, device: Device) -> bool:
        return device.uuid in self._runners and self._runners[device.uuid].alive

    def is_running_on(self, device: Device) -> bool:
        return self._runners.get(device.uuid) in self._handlers

    def is_busy(self, worker: Worker) -> bool:
        return worker in self._handlers

    def start(self, worker: Worker, job: Job, handler: Handler) -> Worker:
        worker.send((job, dict(os.environ), os.getcwd(), list(sys.path)))
        self._handlers[worker] = handler
        return worker

    def start_in_copy(self, job: Job, handler: Handler) -> Worker:
        """For a job that cannot be sent, since it needs a template or a callback that lives in this process."""
        serve = importlib.import_module(f"{__package__}.serve")  # which needs PyTorch
        folder = next((server.folder for server in self._servers.values()), tempfile.gettempdir())
        os.makedirs(folder, 0o700, exist_ok=True)  # its server may not have got that far
        worker = fork_caller(partial(serve.serve_in_copy, job, folder))
        self._handlers[worker] = handler
        return worker

    def wait_for_events(self, seconds: float = POLL_SECONDS) -> None:
        wait([worker.connection for worker in self._handlers], seconds)

    def poll(self, seconds: float = POLL_SECONDS) -> None:
        """Waits a moment for events, and gives each to its job's handler."""
        self.wait_for_events(seconds)
        for worker, handler in list(self._handlers.items()):
            for event in worker.events():
                if isinstance(event, Done | Lost):
                    del self._handlers[worker]
                if isinstance(event, Warned):
                    warn_once(event.message)
                else:
                    handler(event)

    def wait_for(self, worker: Worker) -> None:
        while self.is_busy(worker):
            self.poll()

    def run(self, worker: Worker, job: Job) -> list[Event]:
        """The job's events, once it has ended."""
        events: list[Event] = []
        try:
            self.wait_for(self.start(worker, job, events.append))
        except BaseException:
            self.cancel(worker)
            raise
        return events

    def cancel(self, worker: Worker) -> None:
        self._handlers.pop(worker, None)
        with suppress(AutotuneError):  # its server has gone, and it with that
            worker.end()

    def end_workers(self) -> None:
        """The servers stay, so new workers are quick to come. A runner would hold memory on its card."""
        workers = [*self._handlers, *self._builders, *self._runners.values()]
        for worker in [*workers, *self._spares.values()]:
            worker.connection.close()  # so the idle ones exit side by side, and a spare needs no answer from its server
        with timeline.span("end workers"):
            for worker in workers:
                self.cancel(worker)
        self._builders, self._runners, self._spares = [], {}, {}
        self._servers = {name: server for name, server in self._servers.items() if server.is_running()}

    def close(self) -> None:
        self.end_workers()
        while self._servers:
            self._servers.popitem()[1].close()

    def __enter__(self) -> WorkerPool:
        if WORKER_TEMP in os.environ:
            raise AutotuneError(
                "a file that defines an op tunes when it is imported; put that under `if __name__ == '__main__':`"
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
