"""A benchmark over a list of entries: what serves each workload, timed beside its peers."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.device import Device
from ...core.errors import ArgumentError, ManifestError, warn_once
from ...core.space import Config
from ...core.versions import all_versions
from ...manifest.loading import Entry
from ...manifest.options import TuningOptions
from ...manifest.sources import LARGE_RUN
from ...runtime.selection import choices
from ...runtime.settings import Settings
from ...store.binaries import Binaries
from ...tuning.progress import Progress
from ...tuning.run import reason_to_skip
from ...workers.card import warn_if_busy
from ...workers.pool import Nurseries, Worker
from ...workers.task import Task
from ..cache.builders import Builders
from ..cache.inventory import Runnable
from .ceilings import Ceilings
from .document import Document
from .results import BenchResult
from .text import printable


@dataclass
class _Row:
    result: BenchResult
    runnable: Runnable  # its configs are the one that serves, and the default if that is another
    traffic: tuple[float, float, float]
    serves_default: bool
    options: TuningOptions


class Bench:
    """Always times our kernel, as under `allow_torch=False`. An untuned workload gets the `nearest` policy.

    `results` is complete at any moment, so an interrupted run can still report.
    """

    def __init__(self, entries: Sequence[Entry], device: Device, cache_dir: Path, options: TuningOptions) -> None:
        self.entries, self.device, self.cache_dir, self.options = entries, device, cache_dir, options
        self.ceilings: Ceilings | None = None
        self.worker: Worker | None = None
        self._binaries = Binaries(cache_dir)
        self._rows: list[_Row] = []
        self.results = [self._plan(entry) for entry in entries]

    @property
    def document(self) -> Document:
        return Document(self.device, all_versions(), self.ceilings, self.results)

    def _plan(self, entry: Entry) -> BenchResult:
        result = BenchResult(entry.op.name, entry.id, "planned", key=entry.workload.key)
        with _failing(result):
            if reason := reason_to_skip(entry, self.device):
                result.status, result.reason = "skipped", reason
            elif len(self.entries) <= LARGE_RUN:
                self._choose(entry, result)
        return result

    def _choose(self, entry: Entry, result: BenchResult) -> Config:
        if result.config is None:
            settings = Settings(self.cache_dir, "nearest", allow_torch=False)
            choice = next(choices(entry.op, entry.workload, self.device, settings, settings.on_miss))
            result.source, result.config = choice.source, choice.config
        return result.config or {}

    def _open_rows(self) -> Iterator[_Row]:
        for entry, result in zip(self.entries, self.results, strict=True):
            if result.status == "planned":
                with _failing(result):
                    op, workload, chosen = entry.op, entry.workload, self._choose(entry, result)
                    default = op.default_config(workload, self.device)
                    configs = [chosen] + ([] if default is None or default == chosen else [default])
                    runnable = Runnable(op, workload, self.device, configs, entry.inputs, self._binaries)
                    for config in configs:
                        runnable.binary(config)  # a template that cannot be traced fails its row, and not the builders
                    options = self.options.model_copy(update=entry.tuning)
                    yield _Row(result, runnable, op.traffic(workload), default == chosen, options)

    def execute(self, nurseries: Nurseries, baselines: Sequence[str], with_ceilings: bool = True) -> None:
        warn_if_busy(self.device, workers=int(self.worker is not None))
        rows = self._rows
        try:
            rows += self._open_rows()
            progress = Progress(len(rows), 1, math.inf, enabled=True)
            self._build(rows, nurseries)
            for row in rows:
                while row.result.status == "planned":  # twice if the default config fails
                    self._measure(row, nurseries, baselines, with_ceilings and self.ceilings is None)
                progress.finish(row.result)
        finally:
            for row in rows:
                row.result.set_rates(row.traffic, self.ceilings)
            for result in self.results:
                if result.status == "planned":
                    result.status, result.reason = "skipped", "interrupted"

    def repeat(self, names: Collection[tuple[str, str]], nurseries: Nurseries, baselines: Sequence[str]) -> None:
        """Time the rows of these ops and ids again in a new process. Each keeps the run in which it was faster."""
        if self.worker and self.worker.alive:
            self.worker.end()
        progress = Progress(len(names), 1, math.inf, enabled=True)
        for row in self._rows:
            if (row.result.op, row.result.id) in names:
                again = replace(row, result=replace(row.result, status="planned"))
                while again.result.status == "planned":
                    self._measure(again, nurseries, baselines, with_ceilings=False)
                again.result.set_rates(row.traffic, self.ceilings)
                progress.finish(again.result)
                if again.result.reason or (again.result.time_us or 0) < (row.result.time_us or 0):
                    vars(row.result).update(vars(again.result))

    def _build(self, rows: list[_Row], nurseries: Nurseries) -> None:
        """All at once and in parallel, so that no compiler runs between timings."""
        builders = Builders(self.cache_dir, nurseries, self.options.jobs)
        with suppress(ArgumentError):  # the cache is read-only, so the worker builds for itself
            builders.build([row.runnable for row in rows])
        for row in rows:
            causes = [builders.outcomes.get(row.runnable.name(config)) for config in row.runnable.configs]
            if cause := next(filter(None, causes), None):
                _blame(row, causes.index(cause), cause)

    def _measure(self, row: _Row, nurseries: Nurseries, baselines: Sequence[str], with_ceilings: bool) -> None:
        if self.worker is None or not self.worker.usable():
            self.worker = nurseries.for_running(self.device.kind).fork()
        worker, runnable = self.worker, row.runnable
        task = Task.of(runnable.op, runnable.workload, self.device, self.cache_dir, runnable.inputs, row.options)
        worker.start("bench", task=task, configs=runnable.configs, baselines=baselines, with_ceilings=with_ceilings)
        for kind, content in worker.follow():
            if kind == "warning":
                warn_once(content)
            elif kind == "ceilings":
                self.ceilings = content
            elif kind == "trial":
                _blame(row, content[0], content[1].message)
            elif kind == "bench":
                summaries, host = content
                row.result.set_times(summaries | ({"default": summaries["ours"]} if row.serves_default else {}), host)
            elif kind == "lost" and row.result.status == "planned":
                _blame(row, min(worker.blamed, default=0), content[1])


@contextmanager
def _failing(result: BenchResult) -> Iterator[None]:
    """An error from an op's own callbacks fails only that row."""
    try:
        yield
    except ManifestError:  # in a search-space file, which is bad input
        raise
    except Exception as error:
        result.status, result.reason = "failed", f"{type(error).__name__}: {error}"


def _blame(row: _Row, index: int, cause: str) -> None:
    """A fault of the default config costs the row only that column."""
    if index == 0:
        row.result.status, row.result.reason = "failed", cause
    else:
        del row.runnable.configs[1:]
        warn_once(f"the default config of {row.result.op} {printable(row.result.id)} cannot be timed: {cause}")
