"""Merges one winner or one trial log into a cache, under the lock that tuners take."""

from __future__ import annotations

from pathlib import Path

from ...store.binaries import Binaries
from ...store.files import write_atomically
from ...store.trials import TrialLog
from ...store.winners import Winner, Winners, first_of, free_name, siblings
from .inventory import Stored, inspect, is_of_our_tilelang, workload_lock
from .reports import Report


def merge_winner(theirs: Stored, cache_dir: Path) -> Report:
    """The status is `added`, `replaced`, `kept` (ours stays), `skipped` or `failed`."""
    if theirs.winner is None:
        return Report.of(theirs, "skipped" if theirs.status == "later" else "failed", theirs.reason)
    winners, binaries = Winners(cache_dir), Binaries(cache_dir)
    own = first_of(winners.folder.joinpath(*theirs.path.parts[-3:]))
    with workload_lock(cache_dir, own):
        rejected = (inspect(path, binaries).winner for path in own.parent.glob(f"{own.stem}*.rejected"))
        if any(each and _is_same_kernel(each, theirs.winner) for each in rejected):
            return Report.of(theirs, "skipped", "its config has failed a check here")
        found = [inspect(path, binaries) for path in siblings(own) if path.exists()]
        found += [inspect(path, binaries, shipped=True) for path in winners.shipped_for(own)]
        rivals = [ours for ours in found if _are_rivals(ours, theirs)]
        for ours in rivals:
            if reason := _reason_to_keep(ours, theirs):
                return Report.of(theirs, "kept", f"against the shipped one, {reason}" if ours.shipped else reason)
        beaten = next((ours for ours in rivals if not ours.shipped), None)
        if beaten and beaten.winner is None:
            winners.set_aside(beaten.path)
        write_atomically(beaten.path if beaten else free_name(own), theirs.path.read_bytes())
    return Report.of(theirs, "replaced" if beaten else "added", theirs.reason if theirs.status == "stale" else None)


def _is_same_kernel(a: Winner, b: Winner) -> bool:
    return (a.config, a.runner_up, a.program) == (b.config, b.runner_up, b.program)


def _are_rivals(ours: Stored, theirs: Stored) -> bool:
    """If they may be of different ops or templates, both are kept, and a call takes the one that is current."""
    assert theirs.winner is not None
    if ours.winner is None or "unknown" not in (ours.status, theirs.status):
        return True
    pairs = [(each, other) for each in ours.winner.finalists if (other := theirs.winner.finalist(each["config"]))]
    return bool(pairs) and all(each.get("program") == other.get("program") for each, other in pairs)


def _reason_to_keep(ours: Stored, theirs: Stored) -> str | None:
    assert theirs.winner is not None
    if ours.winner is None:
        return "a later release wrote the one here" if ours.status == "later" else None
    ours_is_stale, theirs_is_stale = (
        each.status == "stale" or not is_of_our_tilelang(winner)
        for each, winner in ((ours, ours.winner), (theirs, theirs.winner))
    )
    if ours_is_stale != theirs_is_stale:
        return "it is stale" if theirs_is_stale else None
    return "it is no faster" if ours.winner.time_us <= theirs.winner.time_us else None


def merge_trials(path: Path, cache_dir: Path) -> int:
    """Append what our log lacks, and give the number of trials added."""
    place = (path.parent.parent.name, path.parent.name, path.stem)
    with workload_lock(cache_dir, path):
        return TrialLog(cache_dir, *place).merge(TrialLog(path.parents[3], *place).read())
