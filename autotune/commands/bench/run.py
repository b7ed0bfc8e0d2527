"""A benchmark over a list of entries: what serves each workload, timed beside its peers."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...checking.given import GivenTensors
from ...core.device import Device
from ...core.errors import ArgumentError, ManifestError, warn_once
from ...core.space import Config
from ...core.text import printable
from ...core.versions import all_versions
from ...core.workload import Workload
from ...manifest.entries import Entry
from ...manifest.imports import switches_for
from ...manifest.options import TuningOptions
from ...manifest.sources import LARGE_RUN
from ...runtime.selection import choices
from ...runtime.settings import Settings
from ...store.binaries import Binaries
from ...store.files import require_writable
from ...store.validity import ranked
from ...store.winners import Winner, Winners
from ...timing.ceilings import Ceilings
from ...tuning.progress import Progress
from ...tuning.run import reason_to_skip
from ...workers.builds import Outcome, build_all, first_failure
from ...workers.card import warn_if_busy
from ...workers.events import CeilingsMeasured, Event, Lost, Timed, Tried
from ...workers.jobs.bench import bench
from ...workers.pool import WorkerPool
from ...workers.sending import SentTask
from ..cache.inventory import WinnerKernels
from .document import Document
from .results import BenchResult


@dataclass
class _Row:
    result: BenchResult
    kernels: WinnerKernels  # its configs are the one that serves, and the default if that is another
    traffic: tuple[float, float, float]
    serves_default: bool
    timeout: float
    tensors: GivenTensors | None
    winner: Winner | None


class Bench:
    """Always times our kernel, as under `allow_torch=False`. An untuned workload gets the `nearest` policy.

    `results` is complete at any moment, so an interrupted run can still report.
    """

    def __init__(self, entries: Sequence[Entry], device: Device, cache_dir: Path, options: TuningOptions) -> None:
        self.entries, self.device, self.cache_dir, self.options = entries, device, cache_dir, options
        self.ceilings: Ceilings | None = None
        self._binaries, self._built = Binaries(cache_dir), dict[Hashable, Outcome]()
        self._rows: list[_Row] = []
        self._served: dict[int, Workload] = {}  # by entry: its own, or that of the range whose winner serves it
        self.results = [self._plan(entry) for entry in entries]

    @property
    def document(self) -> Document:
        return Document(self.device, all_versions(), self.ceilings, self.results)

    def _plan(self, entry: Entry) -> BenchResult:
        key = Winners(self.cache_dir).stored_as(entry.workload, self.device).key
        result = BenchResult(entry.op.name, entry.id, "planned", key=key)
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
            self._served[id(entry)] = choice.ranged or entry.workload
        return result.config or {}

    def _open_rows(self) -> Iterator[_Row]:
        for entry, result in zip(self.entries, self.results, strict=True):
            if result.status == "planned":
                with _failing(result):
                    op, chosen = entry.op, self._choose(entry, result)
                    workload = self._served[id(entry)]
                    default = op.default_config(workload, self.device)
                    configs = [chosen] + ([] if default is None or default == chosen else [default])
                    kernels = WinnerKernels(op, workload, self.device, configs, entry.inputs, self._binaries)
                    kernels.unbuilt()  # a template that cannot be traced fails its row, and not the builders
                    timeout = entry.tuning.get("timeout", self.options.timeout)
                    winner = next(iter(ranked(Winners(self.cache_dir), op, workload, self.device)), None)
                    if winner and winner.kept != "none" and not entry.tensors:
                        result.status = "skipped"
                        result.reason = "it was tuned on your own tensors, and needs them: give its row `tensors`"
                        continue
                    yield _Row(result, kernels, op.traffic(workload), default == chosen, timeout, entry.tensors, winner)

    def execute(self, pool: WorkerPool, baselines: Sequence[str], with_ceilings: bool = True) -> None:
        warn_if_busy(self.device, workers=pool.has_runner(self.device))
        rows = self._rows
        try:
            rows += self._open_rows()
            progress = Progress(len(rows), 1, math.inf, enabled=True)
            self._build(rows, pool)
            for row in rows:
                self._measure(row, pool, baselines, with_ceilings)
                progress.finish(row.result)
        finally:
            for row in rows:
                row.result.set_rates(row.traffic, self.ceilings)
            for result in self.results:
                if result.status == "planned":
                    result.status, result.reason = "skipped", "interrupted"

    def repeat(self, names: Collection[tuple[str, str]], pool: WorkerPool, baselines: Sequence[str]) -> None:
        """Time the rows of these ops and ids again in a new process. Each keeps the run in which it was faster."""
        pool.end_workers()
        progress = Progress(len(names), 1, math.inf, enabled=True)
        for row in self._rows:
            if (row.result.op, row.result.id) in names:
                again = replace(row, result=replace(row.result, status="planned"))
                self._measure(again, pool, baselines, with_ceilings=False)
                again.result.set_rates(row.traffic, self.ceilings)
                progress.finish(again.result)
                if again.result.reason or (again.result.time_us or 0) < (row.result.time_us or 0):
                    vars(row.result).update(vars(again.result))

    def _build(self, rows: list[_Row], pool: WorkerPool) -> None:
        """All at once and in parallel, so that no compiler runs between timings."""
        requests, folder = [request for row in rows for request in row.kernels.unbuilt()], self.cache_dir
        try:
            if requests:
                require_writable(folder)
        except ArgumentError:
            folder = Path(pool.server_for().folder)
        build_all(pool, requests, folder, self._built, self.options)
        for row in rows:
            causes = [first_failure([row.kernels.request(config)], self._built) for config in row.kernels.configs]
            if cause := next(filter(None, causes), None):
                _blame(row, causes.index(cause), cause)

    def _measure(self, row: _Row, pool: WorkerPool, baselines: Sequence[str], with_ceilings: bool) -> None:
        while row.result.status == "planned":  # twice if the default config fails
            with _failing(row.result):
                task = row.kernels.task(row.timeout).on(row.tensors, row.winner)
                job = partial(
                    bench,
                    sent=SentTask.of(task, switches_for(task.op)),
                    candidates=row.kernels.candidates(task, self._built),
                    baselines=baselines,
                    with_ceilings=with_ceilings and self.ceilings is None,
                    temporary=tempfile.gettempdir(),
                )
                for event in pool.run(pool.runner(self.device), job):
                    self._on_event(row, event)

    def _on_event(self, row: _Row, event: Event) -> None:
        match event:
            case CeilingsMeasured(ceilings):
                self.ceilings = ceilings
            case Tried(index, trial):
                _blame(row, index, trial.message)
            case Timed(kernels, _, baselines, host_us):
                ours = dict(zip(("ours", "default"), kernels * (1 + row.serves_default), strict=False))
                row.result.set_times(ours | baselines, host_us)
            case Lost(_, message, suspects) if row.result.status == "planned":
                _blame(row, min(suspects, default=0), message)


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
        del row.kernels.configs[1:]
        warn_once(f"the default config of {row.result.op} {printable(row.result.id)} cannot be timed: {cause}")
