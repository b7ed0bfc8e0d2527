"""`autotune.tune`, and tuning on a miss."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..definition.op import Op
from ..definition.template import as_names
from ..device import Device, choose
from ..errors import BuildError, ManifestError
from ..manifest.loading import Entry, load_all
from ..runtime import settings
from ..runtime.selection import summarise
from ..workers.pool import Nurseries
from ..workload import Workload
from .options import Options, check_count
from .results import Result
from .run import Run

PathLike = str | os.PathLike[str]


def tune(
    manifest: PathLike | Sequence[PathLike],
    *,
    ops: str | Sequence[str] = (),
    tags: str | Sequence[str] = (),
    match: str | None = None,
    device: Any = None,
    threads: int | None = None,
    cache_dir: PathLike | None = None,
    skip_unknown: bool = False,
    dry_run: bool = False,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    force: bool = False,
    sampler: str | None = None,
    early_stop: bool | None = None,
    warm_start: bool | None = None,
    timeout: float | None = None,
    build_timeout: float | None = None,
    progress: bool = True,
) -> list[Result]:
    """Tune the workloads of a manifest, a folder or a list of these; store the winners, and return a result for each.

    The arguments are the flags of `autotune tune`, with `match` for `-k`; they override the manifest's `tuning`.
    A workload that fails has the status `failed`, and raises nothing.
    """
    started = time.monotonic()
    flags = {
        "trials": trials,
        "time_limit": time_limit,
        "seed": seed,
        "jobs": jobs,
        "force": force,
        "sampler": sampler,
        "early_stop": early_stop,
        "warm_start": warm_start,
        "timeout": timeout,
        "build_timeout": build_timeout,
    }
    manifests = [manifest] if isinstance(manifest, str | os.PathLike) else list(manifest)
    with Nurseries() as nurseries:
        run = Run(*prepare(manifests, ops, tags, match, device, threads, cache_dir, flags, skip_unknown))
        if not dry_run:
            run.execute(nurseries, started, progress)
    return run.results


def prepare(
    manifests: Sequence[PathLike],
    ops: str | Sequence[str],
    tags: str | Sequence[str],
    match: str | None,
    device: Any,
    threads: int | None,
    cache_dir: PathLike | None,
    flags: dict[str, Any],
    skip_unknown: bool = False,
) -> tuple[list[Entry], Device, Path, Options]:
    """Everything that can be wrong with the input is found here, before any work.

    `flags` has the options that the caller uses, with None for those that the user did not give.
    """
    check_count("threads", threads, 1)
    Options.merged(flags)
    place = choose(device, threads)
    loaded = load_all([Path(each) for each in manifests], place, as_names(ops), skip_unknown)
    if conflicts := [message for key, message in loaded.conflicts.items() if key in flags and flags[key] is None]:
        raise ManifestError("\n".join(conflicts))
    folder = settings.current().cache_dir if cache_dir is None else settings.as_folder(cache_dir)
    entries = [_overruled(entry, flags) for entry in loaded.select(as_names(ops), as_names(tags), match)]
    return entries, place, folder, Options.merged(loaded.tuning, flags)


def _overruled(entry: Entry, flags: dict[str, Any]) -> Entry:
    kept = {key: value for key, value in entry.tuning.items() if flags.get(key) is None}
    return entry if kept == entry.tuning else replace(entry, tuning=kept)


def tune_one(op: Op, workload: Workload, device: Device, cache_dir: Path) -> None:
    """The workers make their own tensors, so the caller's are never touched."""
    BACKENDS[device.kind].require_compiler()
    shape = next(iter(workload.present.values())).shape
    run = Run([Entry(op, "x".join(map(str, shape)), workload)], device, cache_dir, Options())
    with Nurseries() as nurseries:
        run.execute(nurseries, time.monotonic(), show_progress=True)
    if run.results[0].reason:
        raise BuildError(f"tuning {summarise(workload)} failed: {run.results[0].reason}")
