"""The jobs behind `background.py`, which run beside the user's program and must leave it what it needs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ..card import device_lock
from ..reporter import Reporter
from ..sending import SentTask
from ..task import Candidate
from . import prove

NICENESS = 10  # a tenth of a contested core; with much less, a program that uses all cores would never get its kernels
_TRIES = 20


@cache
def lower_priority(pid: int) -> None:
    """Of a process that leads its own session, and of all that it starts."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, max(NICENESS, os.getpriority(os.PRIO_PROCESS, pid)))
        # A desktop's Linux shares the cores among sessions first. It takes ten such changes a second.
        for _ in range(_TRIES):
            with suppress(BlockingIOError):
                Path(f"/proc/{pid}/autogroup").write_text(str(NICENESS), encoding="ascii")
                return
            time.sleep(0.1)


def at_low_priority(report: Reporter, job: Callable[[Reporter], None]) -> None:
    lower_priority(os.getpid())
    job(report)


def answer(report: Reporter) -> None:
    """Ends as soon as the worker's server has finished its imports."""


def check(report: Reporter, sent: SentTask, candidate: Candidate, most_bytes: int | None) -> None:
    """On a card it takes at most `most_bytes`, and half of what is free. With None, it may take all."""
    report.step([], None)
    with device_lock(sent.device, shared=True):  # it would disturb a tuner that is timing this device
        report.preparing()
        if sent.device.kind == "cuda":
            prove.warm_up(report, sent.device)
            free, total = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(1.0 if most_bytes is None else min(most_bytes, free / 2) / total)
        prove.prove(report, sent, candidate)
