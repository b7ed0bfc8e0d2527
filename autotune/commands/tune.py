"""`autotune tune`, `autotune.tune`, and tuning on a miss."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..checking.given import GivenTensors
from ..cluster.connection import connected
from ..core import timeline
from ..core.device import Device, choose_several
from ..core.errors import ArgumentError, BuildError, UnsupportedError, suggest
from ..core.torch_private import sparing_dynamo
from ..core.workload import Workload
from ..definition import registry
from ..definition.op import Op
from ..dropin.workers import workers as script_workers
from ..manifest.entries import Entry
from ..manifest.options import TuningKeys, TuningOptions
from ..runtime.selection import summarise
from ..tuning.advice import advice_on
from ..tuning.local import LocalExecutor
from ..tuning.results import CallResult, TuningResult
from ..tuning.run import Run, reason_to_skip
from ..tuning.scheduler import Executor
from ..tuning.storage import SharedStorage
from ..workers.pool import WorkerPool
from .common import cache_folder, read_manifests, require_tensors, was_interrupted
from .options import TuneOptions

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TuneOutcome:
    results: list[TuningResult]
    models: list[Device]
    interrupted: bool


def run_tune(options: TuneOptions, pool: WorkerPool, started: float) -> TuneOutcome:
    """The time limit counts from `started`, a `time.monotonic()`."""
    if options.export_studies:
        _check_database(options.export_studies)
    if options.timeline:
        _check_timeline(options.timeline)
    url = os.environ.get("AUTOTUNE_STORAGE") if options.storage is None else options.storage
    storage = SharedStorage(url) if url and not options.dry_run else None
    with timeline.recording(options.timeline, started), sparing_dynamo(), planned(options, pool) as (run, executor):

        def work() -> None:
            if not options.dry_run:
                run.execute(executor, started, options.progress, storage)
            if options.export_studies:
                run.export_studies(options.export_studies)

        return TuneOutcome(run.results, run.models, was_interrupted(work))


@contextmanager
def planned(options: TuneOptions, pool: WorkerPool) -> Iterator[tuple[Run, Executor]]:
    """Everything that can be wrong with the input is found here, before any work."""
    folder = cache_folder(options.cache_dir)
    if options.ray is None:
        with timeline.span("read manifests"):
            devices = choose_several(options.device, options.threads)
            entries, tuning = read_manifests(options, devices[0], options.overrides)
            require_tensors(entries, devices[0])
        with timeline.span("read cache"):
            run = Run(entries, devices, folder, tuning)
        yield run, LocalExecutor(devices, pool, folder, tuning.jobs)
        return
    with connected(options.ray):
        from ..cluster.executor import RayExecutor

        cluster = RayExecutor(options.device, options.threads)
        entries, tuning = read_manifests(options, cluster.devices[0], options.overrides)
        require_tensors(entries, cluster.devices[0])
        cluster.send({entry.op: entry.workload for entry in reversed(entries)})
        yield Run(entries, cluster.devices, folder, tuning), cluster


def tune(manifest: PathLike | Sequence[PathLike], **options: Any) -> list[TuningResult]:
    """Tune the workloads of a manifest, a folder or a list of these; store the winners, and return a result for each.

    The arguments are the flags of `autotune tune`, with `match` for `-k`; they override the manifest's `tuning`.
    `device` may be a list of cards, and `storage` any Optuna storage object. A workload that fails has the status
    `failed`, and raises nothing.
    """
    started = time.monotonic()
    if unknown := sorted(options.keys() - _KEYWORDS):
        raise TypeError(f"tune() has no argument {unknown[0]!r}; {suggest(unknown[0], _KEYWORDS)}")
    with WorkerPool() as pool:
        outcome = run_tune(TuneOptions.given(manifests=manifest, **options), pool, started)
    if outcome.interrupted:
        raise KeyboardInterrupt
    return outcome.results


_KEYWORDS = {
    name: None if name in TuningKeys.model_fields else () if field.default == [] else field.default
    for name, field in TuneOptions.model_fields.items()
    if name != "manifests"
}
vars(tune)["__signature__"] = inspect.signature(tune).replace(
    parameters=[
        inspect.signature(tune).parameters["manifest"],
        *(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _KEYWORDS.items()),
    ]
)


def tune_workload(op: Op, workload: Workload, device: Device, cache_dir: Path, tensors: GivenTensors | None) -> None:
    """For a call that has missed. The workers make tensors or copy them, so the caller's are never changed."""
    BACKENDS[device.kind].require_compiler()
    tune_entry(entry_of(op, workload, tensors), device, cache_dir)


def entry_of(op: Op, workload: Workload, tensors: GivenTensors | None) -> Entry:
    return Entry(op, "x".join(map(str, next(iter(workload.present.values())).shape)), workload, tensors=tensors)


def tune_entry(
    entry: Entry, device: Device, cache_dir: Path, options: TuningOptions | None = None, progress: bool = True
) -> CallResult:
    """Raises unless it ends with a winner."""
    if reason := reason_to_skip(entry, device):
        raise UnsupportedError(f"{summarise(entry.workload)} cannot be tuned: {reason}")
    started, run = time.monotonic(), Run([entry], [device], cache_dir, options or TuningOptions())
    # A user's template has TileLang imported here. A kernel that is being edited is tuned again and again.
    is_own = not registry.is_built_in(entry.op)
    with script_workers() if is_own else WorkerPool() as pool:
        run.execute(LocalExecutor([device], pool, cache_dir, run.options.jobs), started, progress)
    if (result := run.results[0]).reason:
        showing = f"\n`autotune show --op {entry.op.name}` has each failure." * bool(
            result.failures.keys() - {"machine"}
        )
        raise BuildError(f"tuning {summarise(entry.workload)} failed: {result.reason}\n{advice_on(result)}{showing}")
    (study,) = run.studies.values()
    return CallResult(**vars(result), trials=list(study.trials.values()))


def _check_database(path: Path) -> None:
    if _start_of(path, "studies")[:6] not in (b"", b"SQLite"):
        raise ArgumentError(f"{path} exists and is not an SQLite file; name another for the studies")


def _check_timeline(path: Path) -> None:
    if (start := _start_of(path, "timeline")) and not start.startswith(b'{"traceEvents"'):
        raise ArgumentError(f"{path} exists and is not a timeline; name another file")


def _start_of(path: Path, content: str) -> bytes:
    """Of a file that is to be written."""
    if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ArgumentError(f"cannot write the {content} to {path}")
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(16)
