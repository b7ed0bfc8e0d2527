"""Merges one winner or one trial log into a cache, under the lock that tuners take."""

from __future__ import annotations

import os
from pathlib import Path

from ..definition import registry
from ..definition.op import Op
from ..store.files import write_atomically
from ..store.trials import Trial, TrialLog
from ..store.winners import Winner, Winners, free_rejected_name
from ..versions import version_of
from .inventory import Stored, inspect, is_of_our_tilelang, workload_lock
from .reports import Report


def merge_winner(theirs: Stored, cache_dir: Path) -> Report:
    """The status is `added`, `replaced`, `kept` (ours stays), `skipped` or `failed`."""
    if theirs.winner is None:
        return Report.of(theirs, "skipped" if theirs.status == "later" else "failed", theirs.reason)
    own, shipped = (folder.joinpath(*theirs.path.parts[-3:]) for folder in Winners(cache_dir).folders)
    with workload_lock(cache_dir, own):
        rejected = (inspect(path).winner for path in own.parent.glob(f"{own.stem}*.rejected"))
        if any(each and _is_same_kernel(each, theirs.winner) for each in rejected):
            return Report.of(theirs, "skipped", "its config has failed a check here")
        rivals = [inspect(path) for path in (own, shipped) if path.exists()]
        for ours in rivals:
            if reason := _reason_to_keep(ours, theirs):
                return Report.of(theirs, "kept", reason if ours.path == own else f"against the shipped one, {reason}")
        existed = own.exists()
        if existed and rivals[0].winner is None:
            os.replace(own, free_rejected_name(own))
        write_atomically(own, theirs.path.read_bytes())
    return Report.of(theirs, "replaced" if existed else "added", theirs.reason if theirs.status == "stale" else None)


def _is_same_kernel(a: Winner, b: Winner) -> bool:
    return (a.config, a.runner_up, a.template_hash) == (b.config, b.runner_up, b.template_hash)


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
    if ours.status == "unknown" and not ours_is_stale and ours.winner.template_hash != theirs.winner.template_hash:
        return "the two have different templates; name the op's file with --import to tell which is current"
    return "it is no faster" if ours.winner.time_us <= theirs.winner.time_us else None


def merge_trials(path: Path, cache_dir: Path) -> int:
    """Append what our log lacks, and give the number of trials added."""
    place = (path.parent.parent.name, path.parent.name, path.stem)
    theirs, log = TrialLog(path.parents[3], *place).read(), TrialLog(cache_dir, *place)
    with workload_lock(cache_dir, path):
        op = registry.names().get(place[1])
        winner = inspect(Winners(cache_dir).folders[0].joinpath(*place).with_suffix(".json")).winner

        def is_current(trial: Trial) -> bool:
            if op is not None:
                return is_current_code(op, trial.code)
            return winner is not None and trial.code.startswith(_code(winner.template_hash))

        return log.merge(theirs, is_current)


def is_current_code(op: Op, code: str) -> bool:
    return any(code.startswith(_code(template.hash)) for template in op.templates)


def _code(template_hash: str) -> str:
    return f"{template_hash}/{version_of('tilelang')}/"
