"""The tuner's side of its workers. It imports nothing heavy, so workers can start while the tuner loads PyTorch."""

from __future__ import annotations

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from ..core.errors import AutotuneError

WORKER_TEMP = "AUTOTUNE_WORKER_TEMP"
"""Set in workers only. The folder goes with them, so a killed compiler leaves no files."""

# What a kernel or a template can bring on itself. Any other signal is from a scheduler or a user.
_OWN_DOING = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


def _socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(socket.AF_UNIX, kind)
    for end in pair:
        end.setblocking(True)  # whatever default time-out the program has set
    return pair


class Nursery:
    def __init__(self, *preload: str, outlives_thread: bool = False) -> None:
        """Linux ends it with the thread that started it. One that `outlives_thread` ends when its socket closes."""
        self._control, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        self._names = itertools.count()
        self.folder = tempfile.mkdtemp(prefix="autotune-")
        environment = {
            **os.environ,
            WORKER_TEMP: self.folder,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        parent = 0 if outlives_thread else os.getpid()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "autotune.workers.nursery", str(theirs.fileno()), str(parent), *preload],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # a template's print must not spoil --json
                start_new_session=True,  # Ctrl-C is for the tuner, which then ends its workers
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Worker:
        """Returns at once. The worker reads its first job when the nursery has finished importing."""
        name = str(next(self._names)).encode()
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        with theirs:
            try:
                socket.send_fds(self._control, [name], [theirs.fileno()])
            except OSError:
                raise self._gone() from None
        return Worker(self, name, Connection(ours.detach()))

    def end(self, name: bytes) -> int:
        try:
            self._control.send(name)
            return int(self._control.recv(64))
        except (OSError, ValueError):
            raise self._gone() from None

    def _gone(self) -> AutotuneError:
        return AutotuneError("the process that starts workers has died; its error, if it had one, is above")

    def close(self) -> None:
        self._control.close()
        self._process.terminate()
        self._process.wait()


class Worker:
    """Runs one job at a time. Each `step` that it reports sets a deadline, and names the configs to blame."""

    def __init__(self, nursery: Nursery, name: bytes, connection: Connection) -> None:
        self._nursery, self._name, self.connection = nursery, name, connection
        self.alive = True
        self.deadline: float | None = None
        self.limit = 0.0
        self.blamed: list[int] = []

    def usable(self) -> bool:
        """Of an idle worker. It says nothing, so anything to read is its death: by the OOM killer, say."""
        if self.alive and self.connection.poll():
            self.end()
        return self.alive

    def start(self, job: str, **arguments: Any) -> None:
        self.deadline, self.blamed = None, []
        try:
            self.connection.send((job, arguments))
        except OSError:  # it died while idle, which `events` will report
            return

    def events(self) -> Iterator[tuple[str, Any]]:
        """What has arrived. A worker that died or missed its deadline gives `("lost", (status, message))`."""
        try:
            while self.alive and self.connection.poll():
                kind, content = self.connection.recv()
                if kind == "step":
                    self.blamed, limit = content
                    self.limit, self.deadline = limit, None if limit is None else time.monotonic() + limit
                else:
                    self.deadline = None if kind == "done" else self.deadline
                    yield kind, content
        except (EOFError, OSError):
            yield "lost", _describe_exit(self.end())
        if self.alive and self.deadline is not None and time.monotonic() > self.deadline:
            self.end()
            yield "lost", ("timeout", f"did not finish within {self.limit:g} s")

    def follow(self) -> Iterator[tuple[str, Any]]:
        """Waits for the events of the job, up to its last. A worker that is no longer sound is ended."""
        while True:
            wait([self.connection], 0.5)
            for kind, content in self.events():
                last = kind in ("done", "lost")
                if last and self.alive and content is not True:
                    self.end()
                yield kind, content
                if last:
                    return

    def end(self) -> int:
        self.alive = False
        status = self._nursery.end(self._name)
        self.connection.close()
        return status


def _describe_exit(status: int) -> tuple[str, str]:
    if status == -signal.SIGKILL:
        return "memory", "its worker was killed, most likely for lack of memory"
    if status < 0 and -status not in _OWN_DOING:
        return "machine", f"its worker was stopped by {signal.Signals(-status).name}"
    cause = f"{signal.Signals(-status).name} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    return "crash", f"its worker died with {cause}"


class Nurseries:
    """Builders need TileLang. Importing it may touch CUDA, so a worker for a card comes from a nursery without it."""

    def __init__(self) -> None:
        self._started: dict[str, Nursery] = {}

    def for_building(self) -> Nursery:
        return self._start("autotune.backends.building")

    def for_running(self, kind: str) -> Nursery:
        return self._start("tvm_ffi") if kind == "cuda" else self.for_building()

    def _start(self, preload: str) -> Nursery:
        if preload not in self._started:
            self._started[preload] = Nursery(preload)
        return self._started[preload]

    def __enter__(self) -> Nurseries:
        if WORKER_TEMP in os.environ:
            raise AutotuneError(
                "a file that defines an op tunes when it is imported; put that under `if __name__ == '__main__':`"
            )
        return self

    def __exit__(self, *exception: object) -> None:
        for nursery in self._started.values():
            nursery.close()
