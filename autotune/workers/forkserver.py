"""A process that imports the heavy libraries once, and forks a worker on request: a replacement costs milliseconds.

It also ends every worker, with the compilers that it started, when its caller goes away, however that happens.
`multiprocessing`'s fork server does neither, and runs the caller's script again in each child.
"""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn
from unittest import mock

from ..core.environment import WORKER_TEMP

_PR_SET_PDEATHSIG = 1
_WORKER_MODULES = ("serve", "jobs.build", "jobs.measure", "jobs.prove")


def _die_with_parent(how: signal.Signals, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:
        os._exit(1)


def kill(pid: int) -> int:
    """Ends a worker with its compilers, and gives its exit status."""
    for send in (os.killpg, os.kill):  # a worker that has only just been forked has no group yet
        with suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)
    with suppress(ChildProcessError):  # the program has its children reaped for it
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return 1


def run_worker(parent: int, work: Callable[[], None]) -> NoReturn:
    """In a process that has just been forked."""
    try:
        os.setsid()
        faulthandler.disable()
        # TVM's handler of SIGSEGV takes seconds to print a page of frames.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSEGV):
            signal.signal(number, signal.SIG_DFL)
        _die_with_parent(signal.SIGKILL, parent)
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # when memory runs out, the kernel should pick a worker
        work()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _import_without_the_driver(modules: list[str]) -> None:
    """Libraries ask whether there is a card as they load, and no fork can use a driver that has been asked.

    PyTorch can ask NVML instead, but falls back on the driver where that is absent, and under MIG.
    """
    import torch

    has_card = (
        bool(torch.version.cuda) and os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    )
    with mock.patch.object(torch.cuda, "is_available", return_value=has_card):
        for module in modules:
            importlib.import_module(module)


def main(control: socket.socket, caller: int, preload: list[str]) -> None:
    workers: dict[bytes, int] = {}
    me, environment, started = os.getpid(), dict(os.environ), time.monotonic()

    def shut_down(*_: object) -> None:
        if os.getpid() == me:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for pid in workers.values():
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            for pid in workers.values():
                kill(pid)
            shutil.rmtree(os.environ[WORKER_TEMP], ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, shut_down)
    # The only other threads are the idle pools of numerical libraries, which are made to survive a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    try:
        if caller:
            _die_with_parent(signal.SIGTERM, caller)
        os.makedirs(os.environ[WORKER_TEMP], 0o700, exist_ok=True)
        gc.disable()  # imports make no garbage
        _import_without_the_driver([*(f"{__package__}.{name}" for name in _WORKER_MODULES), *preload])
        gc.freeze()  # or each worker's collector would copy every page that it inherits
        gc.enable()
        imported = started, time.monotonic()
        while True:
            name, descriptors, _, _ = socket.recv_fds(control, 64, 1)
            if not name:
                return
            if descriptors:
                if (pid := os.fork()) == 0:
                    control.close()
                    serve = sys.modules[f"{__package__}.serve"].serve
                    run_worker(me, partial(serve, Connection(descriptors[0]), environment, imported))
                workers[name] = pid
                os.close(descriptors[0])
            else:
                control.send(str(kill(workers.pop(name))).encode())
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        shut_down()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
