"""`autotune bench`: what serves each workload, timed beside PyTorch and torch.compile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ..device import Device
from ..errors import warn_once
from ..manifest.loading import Entry
from ..runtime.selection import choices
from ..runtime.settings import Settings
from ..workers.card import warn_if_busy
from ..workers.pool import Nurseries, Worker
from ..workers.task import Task
from .options import Options
from .progress import Progress
from .results import BenchResult
from .run import reason_to_skip

BASELINES = ("eager", "compile")


class Bench:
    """Always times our kernel, as under `allow_torch=False`. An untuned workload gets the `nearest` policy."""

    def __init__(self, entries: Sequence[Entry], device: Device, cache_dir: Path, options: Options) -> None:
        self.entries, self.device, self.cache_dir, self.options = entries, device, cache_dir, options
        self.results = [self._plan(entry) for entry in entries]

    def _plan(self, entry: Entry) -> BenchResult:
        result = BenchResult(entry.op.name, entry.id, "planned")
        try:
            if reason := reason_to_skip(entry, self.device):
                result.status, result.reason = "skipped", reason
            else:
                settings = Settings(self.cache_dir, "nearest", allow_torch=False)
                choice = next(choices(entry.op, entry.workload, self.device, settings, settings.on_miss))
                result.source, result.config = choice.source, choice.config
        except Exception as error:  # from the op's own callbacks
            result.status, result.reason = "failed", f"{type(error).__name__}: {error}"
        return result

    def execute(self, nurseries: Nurseries, baselines: Sequence[str]) -> None:
        planned = [pair for pair in zip(self.entries, self.results, strict=True) if pair[1].status == "planned"]
        worker: Worker | None = None
        warn_if_busy(self.device, workers=0)
        progress = Progress(len(planned), 1, math.inf, enabled=True)
        try:
            for entry, result in planned:
                if worker is None or not worker.usable():
                    worker = nurseries.for_running(self.device.kind).fork()
                task = Task.of(entry.op, entry.workload, self.device, self.cache_dir, entry.inputs, self.options)
                worker.start("bench", task=task, configs=[result.config], baselines=baselines)
                self._follow(worker, result)
                progress.finish(result)
        finally:
            for _, result in planned:
                if result.status == "planned":
                    result.status, result.reason = "skipped", "interrupted"

    def _follow(self, worker: Worker, result: BenchResult) -> None:
        while True:
            wait([worker.connection], 0.5)
            for kind, content in worker.events():
                if kind == "warning":
                    warn_once(content)
                elif kind == "floor":
                    result.floor_us = content and round(content, 2)
                elif kind == "trial":
                    result.status, result.reason = "failed", content[1].message
                elif kind == "bench":
                    _fill(result, *content)
                elif kind in ("done", "lost"):
                    if kind == "lost":
                        result.status, result.reason = "failed", content[1]
                    if worker.alive and content is not True:
                        worker.end()
                    return


def _fill(result: BenchResult, summaries: dict[str, Any], host: dict[str, float]) -> None:
    ours = summaries.pop("ours")
    peers = {name: summary.time_us for name, summary in summaries.items()}
    result.status, result.time_us, result.interval_us = "measured", ours.time_us, list(ours.interval_us)
    result.torch_us, result.compile_us = peers.get("eager"), peers.get("compile")
    result.speedup = round(min(peers.values()) / ours.time_us, 3) if peers else None
    result.host_us, result.torch_host_us = host.get("ours"), host.get("eager")
