"""`autotune.tune`, and tuning on a miss."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..cluster.connection import connected
from ..core.device import Device, choose, choose_several
from ..core.errors import BuildError, ManifestError
from ..core.workload import Workload
from ..definition.op import Op
from ..definition.template import as_names
from ..manifest.loading import Entry, load_all
from ..manifest.options import TuningOptions, check_count
from ..runtime import settings
from ..runtime.selection import summarise
from ..workers.pool import Nurseries
from .host import Host
from .results import TuningResult
from .run import Run
from .site import Site
from .studies import Studies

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
    ray: str | None = None,
    storage: Any = None,
    progress: bool = True,
) -> list[TuningResult]:
    """Tune the workloads of a manifest, a folder or a list of these; store the winners, and return a result for each.

    The arguments are the flags of `autotune tune`, with `match` for `-k`; they override the manifest's `tuning`.
    `device` may be a list of cards, and `storage` any Optuna storage object. A workload that fails has the status
    `failed`, and raises nothing.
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
    order = Order(manifests, ops, tags, match, skip_unknown)
    studies = None if dry_run else open_studies(storage)
    with Nurseries() as nurseries, planned(order, device, threads, ray, cache_dir, flags, nurseries) as (run, site):
        if not dry_run:
            run.execute(site, started, progress, studies)
    return run.results


@dataclass(frozen=True)
class Order:
    """Manifests, and which of their workloads are meant."""

    manifests: Sequence[PathLike]
    ops: str | Sequence[str] = ()
    tags: str | Sequence[str] = ()
    match: str | None = None
    skip_unknown: bool = False

    def read(self, device: Device, flags: dict[str, Any]) -> tuple[list[Entry], TuningOptions]:
        """`flags` has the options that the caller uses, with None for those that the user did not give."""
        loaded = load_all([Path(each) for each in self.manifests], device, as_names(self.ops), self.skip_unknown)
        if conflicts := [message for key, message in loaded.conflicts.items() if key in flags and flags[key] is None]:
            raise ManifestError("\n".join(conflicts))
        chosen = loaded.select(as_names(self.ops), as_names(self.tags), self.match)
        return [_overruled(entry, flags) for entry in chosen], TuningOptions.merged(loaded.tuning, flags)


def open_studies(storage: Any) -> Studies | None:
    storage = os.environ.get("AUTOTUNE_STORAGE") if storage is None else storage
    return Studies(storage) if storage else None


@contextmanager
def planned(
    order: Order,
    device: Any,
    threads: int | None,
    ray: str | None,
    cache_dir: PathLike | None,
    flags: dict[str, Any],
    nurseries: Nurseries,
) -> Iterator[tuple[Run, Site]]:
    """Everything that can be wrong with the input is found here, before any work."""
    check_count("threads", threads, 1)
    TuningOptions.merged(flags)
    if ray is None:
        host = Host(choose_several(device, threads), nurseries)
        entries, options = order.read(host.devices[0], flags)
        yield Run(entries, host.devices, _folder(cache_dir), options), host
        return
    with connected(ray):
        from ..cluster.site import Cluster

        cluster = Cluster(device, threads)
        entries, options = order.read(cluster.devices[0], flags)
        cluster.send({entry.op: entry.workload for entry in reversed(entries)})
        yield Run(entries, cluster.devices, _folder(cache_dir), options), cluster


def prepare(
    order: Order, device: Any, threads: int | None, cache_dir: PathLike | None
) -> tuple[list[Entry], Device, Path, TuningOptions]:
    """As `planned`, for the commands that use one device of this machine and search nothing."""
    check_count("threads", threads, 1)
    place = choose(device, threads)
    entries, options = order.read(place, {})
    return entries, place, _folder(cache_dir), options


def _folder(cache_dir: PathLike | None) -> Path:
    return settings.current().cache_dir if cache_dir is None else settings.as_folder(cache_dir)


def _overruled(entry: Entry, flags: dict[str, Any]) -> Entry:
    kept = {key: value for key, value in entry.tuning.items() if flags.get(key) is None}
    return entry if kept == entry.tuning else replace(entry, tuning=kept)


def tune_one(op: Op, workload: Workload, device: Device, cache_dir: Path) -> None:
    """The workers make their own tensors, so the caller's are never touched."""
    BACKENDS[device.kind].require_compiler()
    shape = next(iter(workload.present.values())).shape
    run = Run([Entry(op, "x".join(map(str, shape)), workload)], [device], cache_dir, TuningOptions())
    with Nurseries() as nurseries:
        run.execute(Host([device], nurseries), time.monotonic(), show_progress=True)
    if run.results[0].reason:
        raise BuildError(f"tuning {summarise(workload)} failed: {run.results[0].reason}")
