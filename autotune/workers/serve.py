"""A worker's main loop."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from ..commands.record import FOLDERS
from ..core.errors import AutotuneWarning
from . import bench_job, jobs, prebuild_job, proof_job
from .pool import WORKER_TEMP

_JOBS: dict[str, Callable[..., None]] = {
    "build": jobs.build,
    "measure": jobs.measure,
    "finals": jobs.finals,
    "bench": bench_job.bench,
    "prebuild": prebuild_job.prebuild,
    "verify": jobs.finals,
    "warm up": proof_job.warm_up,
    "prove": proof_job.prove,
}
_UNLOGGED = ("bench", "prebuild", "verify")  # they are no part of a search, so their failures are not its trials


def serve(connection: Connection) -> None:
    """Each job ends with `done`, whose content says whether this worker is still sound."""
    shared_temp = tempfile.gettempdir()
    warnings.simplefilter("ignore", AutotuneWarning)  # the tuner reads the same files, and warns once for all
    os.environ.pop(FOLDERS, None)  # a recorded program may tune, and a worker must run kernels
    torch.set_grad_enabled(False)
    while True:
        name, arguments = connection.recv()
        # torch.compile keeps its caches in the temporary folder, and they should outlive this run.
        tempfile.tempdir = os.environ["TMPDIR"] = shared_temp if name == "bench" else os.environ[WORKER_TEMP]
        report = jobs.Reporter(connection, arguments.get("task"), logs=name not in _UNLOGGED)
        report.preparing()
        try:
            _JOBS[name](report, **arguments)
        except jobs.SpoiledError:
            report.send("done", False)
        except (Exception, SystemExit) as error:
            report.send("lost", jobs.classify(error))
        else:
            report.send("done", report.sound)
