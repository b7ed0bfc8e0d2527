"""A worker's main loop."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from ..core.environment import RECORDINGS, WORKER_TEMP
from ..core.errors import AutotuneWarning
from ..runtime import settings
from .events import Done, Lost
from .reporter import Reporter, UnsoundError, classify


def serve(connection: Connection, started_with: dict[str, str]) -> None:
    """Each job runs with the environment, the working folder and the import path that its caller has by then."""
    temporary, own_path = os.environ[WORKER_TEMP], list(sys.path)
    set_by_imports = {name: value for name, value in os.environ.items() if started_with.get(name) != value}
    torch.set_grad_enabled(False)

    def in_place_of_caller(report: Reporter) -> None:
        os.environ.clear()
        os.environ.update(set_by_imports | environment | {WORKER_TEMP: temporary, "TMPDIR": temporary})
        os.environ.pop(RECORDINGS, None)  # a recorded program may tune, and a worker must run kernels
        os.chdir(folder)
        sys.path[:] = dict.fromkeys([*path, *own_path])
        settings.configure(on_miss="torch", allow_torch=True)  # for a reference that calls ops
        job(report)

    while True:
        job, environment, folder, path = connection.recv()
        _run(in_place_of_caller, temporary, connection)


def serve_in_copy(job: Callable[[Reporter], None], temporary: str, connection: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.dup2(2, 1)  # a template's print must not spoil --json
    _run(job, temporary, connection, is_last=True)


def _run(job: Callable[[Reporter], None], temporary: str, connection: Connection, is_last: bool = False) -> None:
    warnings.simplefilter("ignore", AutotuneWarning)  # the caller reads the same files, and warns once for all
    os.environ[WORKER_TEMP] = os.environ["TMPDIR"] = tempfile.tempdir = temporary
    report = Reporter(connection)
    report.preparing()
    try:
        job(report)
    except UnsoundError:
        report.send(Done(sound=False))
    except (Exception, SystemExit) as error:
        report.send(Lost(*classify(error)))
    else:
        report.send(Done(report.sound and not is_last))
