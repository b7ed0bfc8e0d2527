"""A worker's main loop."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import torch

from ..core import timeline, torch_private
from ..core.environment import RECORDINGS, WORKER_TEMP
from ..core.errors import AutotuneWarning
from ..runtime import settings
from .events import Done, Lost
from .reporter import Reporter, UnsoundError, classify

_ROLES = {"trace": "tracer", "build": "builder"}  # by job; the others are a runner's


def serve(connection: Connection, started_with: dict[str, str], imported: tuple[float, float]) -> None:
    """Each job runs with the environment, the working folder and the import path that its caller has by then.

    Its server spent the time `imported` on imports.
    """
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
        timeline.add("import", *imported, role="server", thread=os.getppid())
        _do(job, report)

    while True:
        if isinstance(message := connection.recv(), str):
            _warm_up(message, connection)
            continue
        job, environment, folder, path = message
        _run(in_place_of_caller, temporary, connection)


def _warm_up(kind: str, connection: Connection) -> None:
    """What a runner's first job would begin with, until that comes. None of it takes memory on a card."""
    steps: list[Callable[[], object]] = [torch.cuda.init] if kind == "cuda" else []
    # PyTorch imports SymPy when a reference first runs on meta tensors.
    steps += [partial(importlib.import_module, name) for name in ("autotune.ops", "sympy")]
    gc.disable()  # imports make no garbage
    for step in steps:
        if not connection.poll():
            with suppress(Exception):  # the job will say so
                step()
    gc.freeze()
    gc.enable()


def _do(job: Callable[[Reporter], None], report: Reporter) -> None:
    name = getattr(getattr(job, "func", job), "__name__", "job")
    timeline.act_as(_ROLES.get(name, "runner"))
    with timeline.span(f"job: {name}"), torch_private.sparing_dynamo():
        job(report)


def serve_in_copy(job: Callable[[Reporter], None], temporary: str, connection: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.dup2(2, 1)  # a template's print must not spoil --json
    _run(partial(_do, job), temporary, connection, is_last=True)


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
