"""A job's process. autotune is imported late, so that the cold start pays for it."""

import importlib.metadata
import os
import platform
import re
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import models
import torch
from plan import Job, Setup
from turns import Turn

_PACKAGES = ("torch", "triton", "tilelang", "timm", "transformers", "liger-kernel", "tilelang-autotune")


def _machine(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"cpu": processor[1] if processor else platform.machine(), "cores": len(os.sched_getaffinity(0))}
    return machine | {"versions": versions} | ({"card": torch.cuda.get_device_name()} if device == "cuda" else {})


def _work(turn: Turn) -> None:
    if turn.job.part == "start":  # nothing takes as long to build as the native call path, so it comes first
        turn.wait_for_kernels()
    elif turn.job.part == "host":
        import host

        host.measure(turn)
    else:
        {"cold": models.cold, "losses": models.losses, "tune": models.tune}.get(turn.job.part, models.steps)(turn)


def run(job: Job, setup: Setup, deadline: float, connection: Connection) -> None:
    try:
        if job.part != "start":
            connection.send(("machine", _machine(job.device)))
        _work(Turn(job, setup, deadline, connection))
    except Exception as error:
        traceback.print_exc()
        connection.send(("failed", f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"))
    else:
        connection.send(("done", None))
    with suppress(EOFError):
        connection.recv()  # until the scheduler ends it
