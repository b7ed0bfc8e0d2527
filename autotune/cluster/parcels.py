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
from ..tuning.contest import Contest

Parcel = dict[str, bytes]
"""Files, by their path in a cache folder."""


def history_of(contest: Contest) -> Parcel:
    """Its own winners and trials, and those of the workloads that a warm start learns from."""
    cache_dir, own = contest.task.cache_dir, contest.winners.path(contest.workload, contest.device)
    paths = [*own.parent.glob(f"{own.stem}.*"), contest.task.log.path]
    if contest.options.warm_start:
        for _, winner in contest.winners.nearest(contest.workload, contest.device)[: MAX_PRIORS + 1]:
            place = winner.device["name"], contest.workload.op, winner.key
            paths += [
                contest.winners.folders[0].joinpath(*place).with_suffix(".json"),
                TrialLog(cache_dir, *place).path,
            ]
    return _packed(cache_dir, paths)


def binaries_of(contest: Contest, winner: Winner) -> Parcel:
    """Each library comes before its descriptor, so that a reader never meets the one without the other."""
    binaries = (contest.binary(config) for config in (winner.config, winner.runner_up) if config is not None)
    paths = [path for binary in binaries if binary for path in (binary.library, binary.path)]
    return _packed(contest.task.cache_dir, paths)


def unpack(parcel: Parcel, cache_dir: Path) -> None:
    with Binaries(cache_dir).folder_lock(shared=True):
        for name, content in parcel.items():
            write_atomically(cache_dir / name, content)


def _packed(cache_dir: Path, paths: Iterable[Path]) -> Parcel:
    parcel = {}
    for path in paths:
        with suppress(FileNotFoundError):
            parcel[path.relative_to(cache_dir).as_posix()] = path.read_bytes()
    return parcel
