"""The kernels that are being built and checked in the background, as a call sees them.

A job is one candidate of one workload. workers/background.py does the jobs, and leaves binaries and proofs in the
cache. The next call then plans again, on its own thread, and so loads the kernel or goes on to the next candidate.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.request import Request
from ..core.errors import AutotuneError
from ..store.winners import Winner
from . import misses
from .notices import say

if TYPE_CHECKING:
    from .evidence import Evidence


@dataclass(eq=False)
class Job:
    """If it ends with neither a proof nor a failure, the next call does the work itself, and meets the cause."""

    request: Request
    winner: Winner | None
    evidence: Evidence
    allows_grid_barriers: bool
    failure: AutotuneError | None = None
    is_awaited: bool = False  # a caller is blocked on it, so its check may take all the memory that is free
    is_parked: bool = False  # its check needs more memory than the program can spare, until it is awaited
    process: int = field(default_factory=os.getpid)
    over: threading.Event = field(default_factory=threading.Event)

    @property
    def is_inherited(self) -> bool:
        """From the process that this one is a fork of."""
        return self.process != os.getpid()

    @property
    def is_under_way(self) -> bool:
        return not (self.over.is_set() or self.is_inherited)


class _Jobs:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: set[Job] = set()
        self._failed: set[Job] = set()  # whose next candidate has yet to be tried
        self._announced: set[Path] = set()
        self._since: float | None = None  # of the announcement whose end has not been told
        self._has_parked = False

    def under_way(self) -> list[Job]:
        with self._lock:
            return list(self._open)

    def start(self, job: Job) -> None:
        with self._lock:
            self._open.add(job)
            if job.evidence.cache_dir not in self._announced:
                self._announced.add(job.evidence.cache_dir)
                self._since = time.monotonic()
                say("building kernels in the background; PyTorch serves until they are ready, or call autotune.wait()")
        try:
            misses.handler().prepare(job)
        except BaseException:  # Ctrl-C, say; nobody may be left waiting for it
            self.abandon(job)
            raise

    def wait_for(self, awaited: Collection[Job]) -> None:
        try:
            for job in awaited:
                job.is_awaited = True
            misses.handler().resume()
            for job in awaited:
                job.over.wait()
        finally:
            for job in awaited:
                job.is_awaited = False

    def park(self, job: Job) -> None:
        with self._lock:
            job.is_parked = True
            if not self._has_parked:
                self._has_parked = True
                say(
                    f"checking a kernel of {job.request.op.name} needs more memory than this program can spare while "
                    "it runs; PyTorch serves such calls until you call autotune.wait()"
                )

    def finish(self, job: Job, failure: AutotuneError | None = None) -> None:
        with self._lock:
            self._open.discard(job)
            if failure:
                job.failure = failure
                job.evidence.remember(job.request, failure)
                self._failed.add(job)
            self._tell_if_done()
            job.over.set()

    def abandon(self, job: Job) -> None:
        with self._lock:
            self._since = None  # they will never be done
            self.finish(job)

    def followed_up(self, failed: Collection[Job] | None = None) -> None:
        """The workload of these jobs has been planned again; with None, every workload has."""
        with self._lock:
            self._failed = set() if failed is None else self._failed.difference(failed)
            self._tell_if_done()

    def _tell_if_done(self) -> None:
        if self._since is not None and not (self._open or self._failed):
            say(f"the background builds are done, after {time.monotonic() - self._since:.0f} s")
            self._since = None

    def forget_in_fork(self) -> None:
        announced = self._announced
        vars(self).update(vars(_Jobs()), _announced=announced)


jobs = _Jobs()
os.register_at_fork(after_in_child=jobs.forget_in_fork)
