"""Has a worker check a kernel before a call runs it.

There a kernel that hangs or crashes costs nothing, and the caller's tensors, random state and graph capture are out of
reach. The worker stays for a moment, since a model's misses come in a row, and then gives its memory back.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ..backends import BACKENDS
from ..checking import switches
from ..core.device import Device
from ..core.errors import AutotuneError
from .events import Event, Failed, Lost
from .jobs import prove
from .pool import WorkerPool
from .process import Worker
from .sending import SentTask
from .task import Candidate, Task

RUN_SECONDS = 60.0
_IDLE_SECONDS = {"cuda": 5.0, "cpu": 60.0}
_IDLE_SERVER_SECONDS = 120.0


def outcome_of(events: Sequence[Event]) -> tuple[str, str]:
    """The status, as of a trial, and its message. `unchecked` says that the workload cannot be checked at all."""
    match events[0]:
        case Lost(status, message, suspects):
            return status if suspects or status == "memory" else "unchecked", message
        case Failed(_, status, message):
            return status, message
    return "ok", ""


class _Prover:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pool = WorkerPool(builds=False, outlives_thread=True)
        self._timer: threading.Timer | None = None

    def prepare(self, device: Device) -> None:
        """Returns at once, so that the worker starts while the kernel is built."""
        with self._lock, suppress(AutotuneError, OSError):  # `check` meets the fault again
            BACKENDS[device.kind].require_compiler()
            if not self._pool.has_runner(device):
                self._pool.start(self._runner(device), partial(prove.warm_up, device=device), lambda event: None)
            self._after(_IDLE_SERVER_SECONDS, self.close)

    def check(self, task: Task, candidate: Candidate) -> tuple[str, str]:
        with self._lock:
            try:
                sent = SentTask.of(task, switches.read(), is_timed=False)
                self._pool.wait_for(self._runner(task.device))
                job = partial(prove.prove_for_call, sent=sent, candidate=candidate)
                events = self._pool.run(self._runner(task.device), job)
            except Exception as error:
                self._pool.end_workers()
                return "unchecked", f"{type(error).__name__}: {error}"
            finally:
                self._after(_IDLE_SECONDS[task.device.kind], self._end_worker)
        return outcome_of(events)

    def _runner(self, device: Device) -> Worker:
        if not self._pool.has_runner(device):
            self._pool.end_workers()  # that of another card
        return self._pool.runner(device)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """Unless the prover is used again before then."""

        def expire() -> None:
            with self._lock:
                if self._timer is threading.current_thread():
                    action()

        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, expire)
        self._timer.daemon = True
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._timer.start()

    def _end_worker(self) -> None:
        self._pool.end_workers()
        self._after(_IDLE_SERVER_SECONDS, self.close)

    def close(self) -> None:
        self._pool.close()


prover = _Prover()
atexit.register(prover.close)
os.register_at_fork(after_in_child=prover.__init__)  # type: ignore[misc]  # the parent's workers are not the child's
