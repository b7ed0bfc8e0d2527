"""The parts of a cache that travel with a workload: to its worker, and back."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..search.warm_start import MAX_PRIORS
from ..store.binaries import Binaries
from ..store.files import write_atomically
from ..store.trials import TrialLog
from ..store.winners import Winner
from ..tuning.target import Target

CacheFiles = dict[str, bytes]
"""Files, by their path in a cache folder."""


def history_of(target: Target) -> CacheFiles:
    """Its own winners and trials, and those of the workloads that a warm start learns from."""
    cache_dir, own = target.cache_dir, target.winners.path(target.workload, target.device)
    paths = [*own.parent.glob(f"{own.stem}.*"), target.task.log.path]
    if target.options.warm_start:
        for _, winner in target.winners.nearest(target.workload, target.device)[: MAX_PRIORS + 1]:
            place = winner.device["name"], target.workload.op, winner.key
            paths += [
                target.winners.folder.joinpath(*place).with_suffix(".json"),
                TrialLog(cache_dir, *place).path,
            ]
    return _packed(cache_dir, paths)


def binaries_of(target: Target, winner: Winner) -> CacheFiles:
    """Each library comes before its descriptor, so that a reader never meets the one without the other."""
    binaries = (target.binary(config) for config in (winner.config, winner.runner_up) if config is not None)
    paths = [path for binary in binaries if binary for path in (binary.library, binary.path)]
    return _packed(target.cache_dir, paths)


def unpack(files: CacheFiles, cache_dir: Path) -> None:
    with Binaries(cache_dir).folder_lock(shared=True):
        for name, content in files.items():
            write_atomically(cache_dir / name, content)


def _packed(cache_dir: Path, paths: Iterable[Path]) -> CacheFiles:
    files = {}
    for path in paths:
        with suppress(FileNotFoundError):
            files[path.relative_to(cache_dir).as_posix()] = path.read_bytes()
    return files
