"""Starts and ends workers. It imports nothing heavy, so that they can load while the caller loads PyTorch."""

from __future__ import annotations

import gc
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from ..core import timeline
from ..core.environment import WORKER_TEMP
from ..core.errors import AutotuneError
from .events import Done, Event, Lost, Step
from .forkserver import kill, run_worker

# What a kernel or a template can bring on itself. Any other signal is from a scheduler or a user.
_OWN_DOING = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


class Worker:
    """Runs one job at a time. Each step that it reports sets a deadline."""

    def __init__(self, connection: Connection, kill: Callable[[], int]) -> None:
        self.connection, self._kill = connection, kill
        self.alive = True
        self._step, self._stepped = Step((), None, 0), 0.0

    def usable(self) -> bool:
        """Of an idle worker. It says nothing, so anything to read is its death: by the OOM killer, say."""
        if self.alive and self.connection.poll():
            self.end()
        return self.alive

    def send(self, job: Any) -> None:
        with suppress(OSError):  # it died while idle, which `events` will report
            self.connection.send(job)

    def events(self) -> Iterator[Event]:
        """What has arrived, up to the job's last event. A worker that can no longer be trusted is ended."""
        try:
            while self.alive and self.connection.poll():
                event = self.connection.recv()
                if isinstance(event, Step):
                    self._step, self._stepped = event, time.monotonic()
                elif isinstance(event, Done | Lost):
                    yield self._after(event)
                    return
                else:
                    yield event
        except (EOFError, OSError):
            yield self._after(_describe_exit(self.end()))
        if self.alive and self._step.seconds is not None and time.monotonic() > self._stepped + self._step.seconds:
            yield self._after(Lost("timeout", f"did not finish within {self._step.seconds:g} s"))

    def _after(self, last: Done | Lost) -> Done | Lost:
        if isinstance(last, Lost):
            last.suspects = self._step.suspects
        if last != Done(sound=True):
            self.end()
        self._step = Step((), None, 0)
        return last

    def end(self) -> int:
        """Gives its exit status, the first time."""
        if not self.alive:
            return 0
        self.alive = False
        timeline.note_end_of(self._step.process)
        try:
            return self._kill()
        finally:
            self.connection.close()


def _describe_exit(status: int) -> Lost:
    if status == -signal.SIGKILL:
        return Lost("memory", "its worker was killed, most likely for lack of memory")
    if status < 0 and -status not in _OWN_DOING:
        return Lost("machine", f"its worker was stopped by {signal.Signals(-status).name}")
    cause = f"{signal.Signals(-status).name} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    return Lost("crash", f"its worker died with {cause}")


class ForkServer:
    """The caller's end of `forkserver.py`."""

    def __init__(self, *preload: str, outlives_thread: bool = False) -> None:
        """Linux ends it with the thread that started it. One that `outlives_thread` ends when its socket closes."""
        self._control, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        self._names = itertools.count()
        # The server makes it, since it could not remove one that we made just before we were killed.
        self.folder = os.path.join(tempfile.gettempdir(), f"autotune-{uuid.uuid4().hex[:16]}")
        environment = {
            **os.environ,
            WORKER_TEMP: self.folder,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        }
        parent = 0 if outlives_thread else os.getpid()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.forkserver", str(theirs.fileno()), str(parent), *preload],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # a template's print must not spoil --json
                start_new_session=True,  # Ctrl-C is for the caller, which then ends its workers
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_running(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Worker:
        """Returns at once. The worker reads its first job when the server has finished importing."""
        name = str(next(self._names)).encode()
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        with theirs:
            try:
                socket.send_fds(self._control, [name], [theirs.fileno()])
            except OSError:
                raise _server_died() from None
        return Worker(Connection(ours.detach()), partial(self._kill, name))

    def _kill(self, name: bytes) -> int:
        try:
            self._control.send(name)
            return int(self._control.recv(64))
        except (OSError, ValueError):
            raise _server_died() from None

    def close(self) -> None:
        self._control.close()
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)  # if the server was killed, it has not


def fork_caller(work: Callable[[Connection], None]) -> Worker:
    """A worker that is a copy of this process, for one job. It sees all that we do, but cannot use a card."""
    ours, theirs = _socket_pair(socket.SOCK_STREAM)
    parent = os.getpid()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()  # or the copy would print it too
    with theirs, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # a job that waits for another thread's lock times out
        collects = gc.isenabled()
        gc.disable()
        try:
            if (pid := os.fork()) == 0:
                gc.freeze()  # our garbage may hold a CUDA module or a temporary folder, which the copy must not free
                gc.enable()
                run_worker(parent, partial(work, Connection(theirs.detach())))
        finally:
            if collects:
                gc.enable()
    return Worker(Connection(ours.detach()), partial(kill, pid))


def _server_died() -> AutotuneError:
    return AutotuneError("the process that starts workers has died; its error, if it had one, is above")


def _socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(socket.AF_UNIX, kind)
    for end in pair:
        end.setblocking(True)  # whatever default time-out the program has set
    return pair
