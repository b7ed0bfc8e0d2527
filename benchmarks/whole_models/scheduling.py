"""Runs jobs side by side until each is ready, and then gives each in turn the whole machine. It imports no PyTorch."""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from plan import Job, Setup
from results import Results

_USABLE = 0.85  # of a card's memory; the rest is for the workers that check and tune kernels
_GRACE_SECONDS = 2.0  # for a job that has stopped waiting for its kernels to get ready


def _serve(job: Job, setup: Setup, deadline: float, connection: Connection) -> None:
    """In the job's process, before PyTorch is imported."""
    os.setpgid(0, 0)  # so that its compilers can be ended with it
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    cache = tempfile.mkdtemp() if job.part == "cold" else setup.cache_dir / ("tuned" if job.tuned else "untuned")
    os.environ.update(AUTOTUNE_CACHE_DIR=str(cache), HF_HUB_OFFLINE="1")
    if job.part == "cold":
        os.environ.pop("AUTOTUNE_NATIVE_DIR", None)
    else:
        os.environ.setdefault("AUTOTUNE_NATIVE_DIR", str(setup.cache_dir / "native"))
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(setup.cache_dir / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # a dozen processes compile at once
    if job.device == "cuda":
        os.environ.setdefault("OMP_NUM_THREADS", "2")
    import jobs

    jobs.run(job, setup, deadline, connection)


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _card_gigabytes() -> float:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return min((pynvml.nvmlDeviceGetMemoryInfo(card).total / 2**30 for card in cards), default=40.0)
    return 40.0


@dataclass(eq=False)
class _Live:
    job: Job
    process: Any
    connection: Connection
    gigabytes: float
    state: str = "preparing"  # then "ready", "timing" and "done"


class Scheduler:
    def __init__(self, setup: Setup, width: int, deadline: float, results: Results) -> None:
        self._setup, self._width, self._deadline, self._results = setup, max(width, 1), deadline, results
        self._live: list[_Live] = []
        self._started = time.monotonic()

    def run(self, jobs: Sequence[Job]) -> None:
        waiting = list(jobs)
        room = _USABLE * _card_gigabytes() if any(job.gigabytes for job in jobs) else math.inf
        # However short the limit, half of it is for getting ready.
        reserve = min(sum(job.turn_seconds for job in jobs) + _GRACE_SECONDS, (self._deadline - self._started) / 2)
        ready_by = self._deadline - reserve
        try:
            while waiting and time.monotonic() < ready_by:
                self._admit(waiting, room, ready_by - _GRACE_SECONDS)
                while preparing := self._in("preparing"):
                    self._listen(preparing, ready_by)
                    self._admit(waiting, room, ready_by - _GRACE_SECONDS)
                for live in sorted(self._in("ready"), key=lambda each: each.job.part == "cold"):
                    self._give_turn(live)
                self._end(self._live)
        finally:
            self._end(self._live)
        for job in waiting:
            self._fail(job, "the time limit came before its turn")

    def _in(self, state: str) -> list[_Live]:
        return [live for live in self._live if live.state == state]

    def _admit(self, waiting: list[Job], room: float, deadline: float) -> None:
        for job in list(waiting):
            fits = sum(live.gigabytes for live in self._live) + job.gigabytes <= room and len(self._live) < self._width
            if time.monotonic() < deadline + _GRACE_SECONDS and (fits or not self._live):
                waiting.remove(job)
                ours, theirs = multiprocessing.Pipe()
                arguments = job, self._setup, deadline, theirs
                process = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
                process.start()
                theirs.close()
                self._live.append(_Live(job, process, ours, job.gigabytes))

    def _give_turn(self, live: _Live) -> None:
        live.state = "timing"
        with suppress(OSError):  # listening tells how it died
            live.connection.send("go")
        while live.state == "timing":
            self._listen([live], self._deadline)
        if live.job.part == "cold":  # its builds go on
            self._end([live])

    def _listen(self, some: list[_Live], until: float) -> None:
        """Takes one message from each that has any."""
        heard = wait([live.connection for live in some], min(max(until - time.monotonic(), 0), 60))
        for live in some:
            if live.connection in heard:
                try:
                    self._hear(live, *live.connection.recv())
                except (EOFError, OSError):
                    self._end([live])
                    self._fail(live.job, f"its process ended with the status {live.process.exitcode}")
            elif time.monotonic() >= until:
                self._fail(live.job, f"the time limit came while it was {live.state}")
                self._end([live])

    def _hear(self, live: _Live, kind: str, content: Any) -> None:
        if kind == "machine":
            self._results.note_machine(content)
        elif kind == "ready":
            live.state, live.gigabytes = "ready", content
            self._say(live.job, "ready")
        elif kind == "result":
            self._results.add(live.job, content)
            self._say(live.job, content)
        elif kind == "done" and live.state == "timing":
            live.state = "done"  # it is left alive, since the end of a process would disturb the next turn
        else:
            self._end([live])
            if kind == "failed":
                self._fail(live.job, content)

    def _fail(self, job: Job, reason: str) -> None:
        if job.part != "start":  # which has no result: the jobs that needed it say so
            self._results.add(job, {"failure": reason})
            self._say(job, f"failed: {reason}")

    def _say(self, job: Job, news: object) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {job}: {news}", file=sys.stderr, flush=True)

    def _end(self, some: list[_Live]) -> None:
        for live in (some := [live for live in some if live in self._live]):
            with suppress(ProcessLookupError):  # it has ended, or has no group yet
                os.killpg(live.process.pid, signal.SIGKILL)
            live.process.kill()
        for live in some:
            live.process.join()
            live.connection.close()
            live.state = "done"
            self._live.remove(live)
