"""`autotune cache export` and `autotune cache import`."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ...core.errors import ArgumentError, AutotuneError, warn_once
from ...runtime.dispatch import forget_plans
from ...store.binaries import Binaries, is_intact
from ...store.files import require_writable, write_atomically
from ..options import ExportOptions, ImportOptions
from .archive import pack, unpack
from .binary_files import binaries_in, needed_by
from .inventory import Stored, stored_winners
from .merge import merge_trials, merge_winner
from .reports import CacheOutcome, Report
from .selection import Selection, open_folder, opened
from .shipping import export_folder, export_module


def export_cache(options: ExportOptions) -> CacheOutcome:
    if [options.archive, options.winners, options.python].count(None) != 2:
        raise ArgumentError("name one thing to write: a .tar.gz file, --winners FOLDER or --python FILE")
    cache_dir, selection = opened(options)
    winners = stored_winners(cache_dir, selection)
    if options.archive:
        return _export_archive(winners, options.archive, cache_dir, selection)
    if options.winners:
        return CacheOutcome(export_folder(winners, options.winners, cache_dir))
    assert options.python is not None
    return CacheOutcome(export_module(winners, options.python, options))


def _export_archive(winners: list[Stored], archive: Path, cache_dir: Path, selection: Selection) -> CacheOutcome:
    """Shipped winners are left out, since every installation has them. Their binaries are not."""
    own = [each for each in winners if not each.shipped]
    readable = [each.path for each in own if each.status != "damaged"]
    logs = selection.files(cache_dir / "trials", "*.jsonl")
    binaries = needed_by(winners, (binary for binary in binaries_in(cache_dir) if not binary.fault))
    built = {path for each in binaries if each.binary for path in (each.binary.library, each.path)}
    # With these, a built-in op finds its binary without importing TileLang.
    traced = {
        each.binaries.programs.path(each.request(config))
        for each in (stored.kernels for stored in own)
        if each
        for config in each.configs
    }
    files = [*readable, *logs, *sorted(built), *sorted(filter(None, traced) if built else ())]
    if not files:
        raise ArgumentError(f"there is nothing to export: no winner or trial in {cache_dir} matches the selection")
    trials = sum(len(log.read_bytes().splitlines()) for log in logs)
    pack(cache_dir, files, archive)
    reports = [
        Report.of(each, "skipped", each.reason) if each.status == "damaged" else Report.of(each, "exported")
        for each in own
    ]
    return CacheOutcome(reports, counts={"trials": trials, "binaries": len(binaries)})


def import_cache(options: ImportOptions) -> CacheOutcome:
    cache_dir = open_folder(options, may_be_new=True)
    with tempfile.TemporaryDirectory(prefix="autotune-") as temporary:
        theirs = Path(temporary)
        offered = unpack(options.archive, theirs, options.binaries)
        selection = Selection.checked(options.ops, options.device, [theirs / "winners", theirs / "trials"])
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
    if offered and not options.binaries:
        warn_once(
            f"{offered} kernel(s) in the archive were left out, since loading one runs its code: "
            "run `autotune cache build`, or import with --binaries if you trust the archive"
        )
    return CacheOutcome(reports, ("failed",), counts={"trials": trials, "binaries": taken})


def _take_binaries(theirs: Path, cache_dir: Path, selection: Selection) -> int:
    """Each keeps its key, which names its instruction set, so no other processor ever looks it up."""
    store, offered, taken = Binaries(cache_dir), binaries_in(theirs), 0
    needed = needed_by(stored_winners(theirs, selection), offered) if selection.device else set(offered)
    for file in offered:
        if file not in needed or not selection.covers_op(file.op):
            continue
        if file.fault or file.binary is None:
            warn_once(f"a binary in the archive is left out: {file.fault or 'a later release wrote it'}")
        elif not any(
            each.built_with == file.binary.built_with and is_intact(each.library) for each in store.builds(file.key)
        ):
            store.copy_in(file.binary)
            taken += 1
    for path in theirs.glob("programs/*/*.json"):
        write_atomically(cache_dir / path.relative_to(theirs), path.read_bytes())
    return taken
