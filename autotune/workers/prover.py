"""Has a worker check a kernel before a call runs it.

There a kernel that hangs or crashes costs nothing, and the caller's tensors, random state and graph capture are out of
reach. The worker stays for a moment, since a model's misses come in a row, and then gives its memory back.
"""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ..backends import BACKENDS
from ..backends.request import Request
from ..checking import switches
from ..checking.existing import with_kernel_checks
from ..core.device import Device
from ..core.environment import IS_PROVER
from ..core.errors import AutotuneError
from ..definition.reference import calls_hash
from ..store.binaries import Binary
from .origin import Origin
from .pool import Nursery, Worker
from .sending import pickled

_IDLE_SECONDS = {"cuda": 5.0, "cpu": 60.0}
_IDLE_NURSERY_SECONDS = 120.0


class _Prover:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._nursery: Nursery | None = None
        self._worker: Worker | None = None
        self._device: str | None = None
        self._unanswered = 0  # jobs that were started, and not followed
        self._timer: threading.Timer | None = None

    def prepare(self, device: Device) -> None:
        """Returns at once, so that the worker starts while the kernel is built."""
        with self._lock, suppress(AutotuneError, OSError):  # `check` meets the fault again
            BACKENDS[device.kind].require_compiler()
            self._ready(device)
            self._rest(_IDLE_NURSERY_SECONDS)

    def check(self, request: Request, binary: Binary, left_out: Collection[str]) -> tuple[str, str]:
        """The status, as of a trial, and its message. `unchecked` says that the workload cannot be checked at all."""
        with self._lock:
            try:
                outcome = self._attempt(request, binary, left_out, imports=False)
                if outcome[0] == "unchecked":  # its reference may hold a lock or a custom op, which an import makes
                    again = self._attempt(request, binary, left_out, imports=True)
                    outcome = outcome if again[0] == "unchecked" else again
                return outcome
            finally:
                self._rest(_IDLE_SECONDS[request.device.kind])

    def _attempt(self, request: Request, binary: Binary, left_out: Collection[str], imports: bool) -> tuple[str, str]:
        op, workload, device = request.op, request.workload, request.device
        try:
            is_sure = all(template.is_built_in for template in op.templates)
            job: dict[str, Any] = {
                "calls": None if is_sure else calls_hash(op, workload),
                "binary": binary,
                "left_out": left_out,
            }
            if imports:
                job |= {"origin": Origin.of(op), "payload": pickle.dumps((None, (), workload, request.config, device))}
            else:
                job |= {
                    "origin": None,
                    "payload": pickled((*with_kernel_checks(op, workload, device), workload, request.config, device)),
                }
            worker = self._ready(device)
            worker.start("prove", process=_process(), **job)
            return self._outcome(worker)
        except BaseException as error:
            self._end_worker()
            if not isinstance(error, Exception):
                raise
            return "unchecked", f"{type(error).__name__}: {error}"

    def _outcome(self, worker: Worker) -> tuple[str, str]:
        outcome = "unchecked", "its worker gave no answer"
        for _ in range(self._unanswered + 1):
            for kind, content in worker.follow():
                if kind in ("outcome", "lost"):
                    outcome = (
                        content
                        if kind == "outcome" or worker.blamed or content[0] == "memory"
                        else ("unchecked", content[1])
                    )
            if not worker.alive:
                break
        self._unanswered = 0
        return outcome

    def _ready(self, device: Device) -> Worker:
        if self._device != device.uuid or not (self._worker and (self._unanswered or self._worker.usable())):
            self._end_worker()
            if self._nursery is None or not self._nursery.is_running():
                self._nursery = Nursery(outlives_thread=True)
            self._worker, self._device, self._unanswered = self._nursery.fork(), device.uuid, 1
            self._worker.start("warm up", process=_process(), device=device)
        assert self._worker is not None
        return self._worker

    def _rest(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self._expire)
        self._timer.daemon = True
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._timer.start()

    def _expire(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            if self._worker:
                self._end_worker()
                self._rest(_IDLE_NURSERY_SECONDS)
            else:
                self.close()

    def _end_worker(self) -> None:
        worker, self._worker, self._unanswered = self._worker, None, 0
        if worker and worker.alive:
            with suppress(AutotuneError):  # its nursery has gone, and it with that
                worker.end()

    def close(self) -> None:
        nursery, self._nursery, self._worker = self._nursery, None, None
        if nursery:
            nursery.close()


def _process() -> dict[str, Any]:
    """What a reference may read of its surroundings."""
    environment = {**os.environ, IS_PROVER: "1"}
    return {"environment": environment, "folder": os.getcwd(), "path": list(sys.path), "switches": switches.read()}


prover = _Prover()
atexit.register(prover.close)
os.register_at_fork(after_in_child=prover.__init__)  # type: ignore[misc]  # the parent's workers are not the child's
