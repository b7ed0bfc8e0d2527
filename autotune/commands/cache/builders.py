"""Builds the missing binaries of many winners, in batches, on parallel workers."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Hashable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from ...backends import BACKENDS
from ...core.errors import AutotuneError
from ...core.space import Config
from ...store.files import require_writable
from ...workers.pool import Nurseries, Worker
from ...workers.task import Task
from .inventory import Runnable

_BATCH = 8  # as in tuning: more kernels in one compiler run save little


class Builders:
    """`outcomes` holds, by `Runnable.name`, None for each kernel that was built and the cause for each that failed."""

    def __init__(self, cache_dir: Path, nurseries: Nurseries, jobs: int | None = None) -> None:
        self.cache_dir, self.nurseries, self.jobs = cache_dir, nurseries, jobs or len(os.sched_getaffinity(0))
        self.outcomes: dict[Hashable, str | None] = {}
        self._kernels: dict[Hashable, tuple[Task, Config]] = {}
        self._batches: deque[list[Hashable]] = deque()

    def missing(self, runnable: Runnable) -> dict[Hashable, Config]:
        return {runnable.name(config): config for config in runnable.configs if not runnable.binary(config)}

    def build(self, runnables: Sequence[Runnable]) -> None:
        by_arch: dict[str, list[Hashable]] = {}
        for runnable in runnables:
            for key, config in self.missing(runnable).items():
                if key in self._kernels:
                    continue
                try:
                    BACKENDS[runnable.device.kind].require_compiler()
                    self._kernels[key] = runnable.task(), config
                except AutotuneError as error:
                    self.outcomes[key] = str(error)
                else:
                    by_arch.setdefault(runnable.device.arch, []).append(key)
        if by_arch:
            require_writable(self.cache_dir)
        size = min(math.ceil(len(self._kernels) / self.jobs), _BATCH)
        for keys in by_arch.values():
            self._batches += (keys[start : start + size] for start in range(0, len(keys), size))
        self._run()

    def _run(self) -> None:
        busy: dict[Worker, list[Hashable]] = {}
        while self._batches or busy:
            while self._batches and len(busy) < self.jobs:
                worker, keys = self.nurseries.for_building().fork(), self._batches.popleft()
                kernels = [self._kernels[key] for key in keys]
                worker.start("prebuild", task=kernels[0][0], kernels=kernels)
                busy[worker] = keys
            wait([worker.connection for worker in busy], 0.5)
            for worker, keys in list(busy.items()):
                for kind, content in worker.events():
                    if kind == "outcome":
                        self.outcomes[keys[content[0]]] = content[1]
                    elif kind in ("done", "lost"):
                        del busy[worker]
                        if worker.alive:
                            worker.end()
                        if kind == "lost":
                            self._blame(keys, [keys[index] for index in worker.blamed], content[1])

    def _blame(self, keys: list[Hashable], blamed: list[Hashable], cause: str) -> None:
        """A worker died or hung. Its suspects are built alone, so that one bad kernel costs no other."""
        left = [key for key in keys if key not in self.outcomes]
        suspects = [key for key in left if key in blamed] or left
        if len(suspects) == 1:
            self.outcomes[suspects[0]] = cause
        else:
            self._batches += ([key] for key in suspects)
        if others := [key for key in left if key not in suspects]:
            self._batches.append(others)
