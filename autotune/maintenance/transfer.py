"""`autotune cache export` and `autotune cache import`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ArgumentError, AutotuneError, warn_once
from ..runtime.dispatch import forget_plans
from ..store.binaries import Binaries
from ..store.files import require_writable
from .archive import pack, unpack
from .binary_files import binaries_in, needed_by
from .inventory import stored_winners
from .merge import merge_trials, merge_winner
from .reports import Report
from .selection import Selection


@dataclass(frozen=True)
class Transfer:
    reports: list[Report]
    trials: int
    binaries: int


def export_cache(cache_dir: Path, selection: Selection, archive: Path) -> Transfer:
    """Shipped winners are left out, since every installation has them. Their binaries are not."""
    winners = stored_winners(cache_dir, selection)
    own = [each for each in winners if not each.shipped]
    readable = [each.path for each in own if each.status != "damaged"]
    logs = selection.files(cache_dir / "trials", "*.jsonl")
    binaries = needed_by(winners, (binary for binary in binaries_in(cache_dir) if not binary.fault))
    files = [*readable, *logs, *sorted({path for each in binaries for path in (each.library, each.path) if path})]
    if not files:
        raise ArgumentError(f"there is nothing to export: no winner or trial in {cache_dir} matches the selection")
    trials = sum(len(log.read_bytes().splitlines()) for log in logs)
    pack(cache_dir, files, archive)
    reports = [
        Report.of(each, "skipped", each.reason) if each.status == "damaged" else Report.of(each, "exported")
        for each in own
    ]
    return Transfer(reports, trials, len(binaries))


def import_cache(cache_dir: Path, archive: Path, ops: Sequence[str], device: str | None, binaries: bool) -> Transfer:
    with tempfile.TemporaryDirectory(prefix="autotune-") as temporary:
        theirs = Path(temporary)
        offered = unpack(archive, theirs, binaries)
        selection = Selection.checked(ops, device, [theirs / "winners", theirs / "trials"])
        require_writable(cache_dir)
        try:
            # Binaries first, so that a reader with no compiler never meets a winner before its kernel.
            taken = _take_binaries(theirs, cache_dir, selection)
            reports = [merge_winner(each, cache_dir) for each in stored_winners(theirs, selection, shipped=False)]
            trials = sum(merge_trials(log, cache_dir) for log in selection.files(theirs / "trials", "*.jsonl"))
        except OSError as error:
            raise AutotuneError(f"the import stopped part-way, and can be run again: {error}") from None
        finally:
            forget_plans()
    if offered and not binaries:
        warn_once(
            f"{offered} kernel(s) in the archive were left out, since loading one runs its code: "
            "run `autotune cache build`, or import with --binaries if you trust the archive"
        )
    return Transfer(reports, trials, taken)


def _take_binaries(theirs: Path, cache_dir: Path, selection: Selection) -> int:
    """Each keeps its key, which names its instruction set, so no other processor ever looks it up."""
    store, offered, taken = Binaries(cache_dir), binaries_in(theirs), 0
    needed = needed_by(stored_winners(theirs, selection), offered) if selection.device else set(offered)
    for binary in offered:
        if binary not in needed or not selection.covers_op(binary.op) or store.find(binary.path.stem):
            continue
        if binary.fault or binary.library is None:
            warn_once(f"a binary in the archive is left out: {binary.fault or 'a later release wrote it'}")
        else:
            store.copy_in(binary.library, binary.path)
            taken += 1
    return taken
