"""`autotune cache export --winners` and `--python`: winners in the two forms in which a library can carry them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from ...core.errors import ArgumentError, warn_once
from ...core.literals import literal
from ...core.workload import SHARED_DIGITS, digest, range_around
from ...definition import registry
from ...store.files import FORMAT, write_atomically
from ...store.winners import Winner, shipped_folder
from ..options import ExportOptions
from .inventory import Stored, is_of_our_tilelang
from .reports import Report

_SIGNATURE = b"`autotune cache export --python` wrote this file."
_TABLE = "WINNERS: dict[str, list[dict[str, Any]]] = "


def export_folder(winners: Sequence[Stored], folder: Path, cache_dir: Path) -> list[Report]:
    """It adds to the folder, which may hold the winners of other machines."""
    folder = folder.resolve()
    if folder.is_relative_to(cache_dir.resolve() / "winners") or (folder.exists() and not folder.is_dir()):
        raise ArgumentError(f"{folder} is a file or a part of the cache; name a folder in your library")
    own = [each for each in winners if not (each.shipped or (each.winner and each.winner.is_drop_in))]
    if folder in registry.winner_folders():
        own = [each for each in own if folder in registry.winner_folders(each.path.parent.name)]
    elif any(each.status == "current" for each in own):
        warn_once(f"no imported op has winners={str(folder)!r}, so none will find the winners there")
    chosen, reports = _fit_to_ship(own, lambda winner: str(_place(winner)))
    for winner in chosen:
        document = json.dumps({"format": FORMAT, **_portable(winner).to_json()}, indent=2) + "\n"
        _write(folder / _place(winner), document)
    left = [each for each in winners if each.shipped and each.path.is_relative_to(folder) and each.status != "current"]
    left = [each for each in left if each.path.relative_to(folder) not in map(_place, chosen)]
    return reports + [Report.of(each, each.status, f"{each.reason}, or delete {each.path}") for each in left]


def _place(winner: Winner) -> Path:
    return Path(winner.device["name"], winner.workload["op"], f"{winner.key}.json")


def _portable(winner: Winner) -> Winner:
    """Without the author's paths; and without proofs, since each user's binary is built elsewhere."""
    finalists = [{name: each[name] for name in each if name != "built_with"} for each in winner.finalists]
    return replace(winner, finalists=finalists, origin=None)


def export_module(winners: Sequence[Stored], path: Path, options: ExportOptions) -> list[Report]:
    """The built-in ops' shipped winners are left out, unless `--op` asks for them."""
    code = resources.files(__package__).joinpath("picker.py").read_text(encoding="utf-8")
    if path.suffix != ".py":
        raise ArgumentError(f"a module's name ends in .py, and {path} does not")
    if path.exists() and not (path.is_file() and _is_replaceable(path)):
        raise ArgumentError(f"{path} exists and is no exported module; name another file")
    wanted = [each for each in winners if options.ops or not each.path.is_relative_to(shipped_folder())]
    chosen, reports = _fit_to_ship(wanted, _as_picked)
    by_op: dict[str, list[str]] = {}
    for winner in sorted(chosen, key=_place):
        entry = _entry(winner, chosen)
        fields = "".join(f"            {literal(name)}: {literal(value)},\n" for name, value in entry.items())
        by_op.setdefault(winner.workload["op"], []).append(f"        {{\n{fields}        }},\n")
    table = "".join(f"    {literal(op)}: [\n{''.join(entries)}    ],\n" for op, entries in by_op.items())
    _write(path, code.replace(f"{_TABLE}{{}}", f"{_TABLE}{{\n{table}}}"))
    return reports


def _as_picked(winner: Winner) -> str:
    """The module cannot tell an op's variants apart, nor a drop-in's kernel from what it was before an edit."""
    return digest([winner.device["name"], winner.workload | {"variant": None}])


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(1000)
    return not first or _SIGNATURE in first


def _ranges(winner: Winner, others: Iterable[Winner]) -> dict[str, list[int]]:
    """The dynamic sizes that it was checked on, less those that have another winner."""
    checked = (winner.finalist(winner.config) or {}).get("sizes", {})
    ranges = {name: [*checked.get(name, (size, size))] for name, size in winner.sizes.items()}
    for other in others if ranges else ():
        if (other.key[:SHARED_DIGITS], other.device) == (winner.key[:SHARED_DIGITS], winner.device):
            for name, size in other.sizes.items():
                (least, greatest), ends = range_around(size), ranges[name]
                ends[0] = max(ends[0], greatest + 1) if greatest < winner.sizes[name] else ends[0]
                ends[1] = min(ends[1], least - 1) if least > winner.sizes[name] else ends[1]
    return ranges


def _entry(winner: Winner, others: Iterable[Winner]) -> dict[str, Any]:
    row, tensors, statics = winner.row, winner.workload["tensors"], winner.workload["statics"]
    absent = [name.removesuffix("_shape") for name in row if name.endswith("_shape") and row[name] is None]
    absent = [name for name in absent if f"{name}_shape" not in statics]
    described = {f"{name}_{key}" for name in (*tensors, *absent) for key in ("shape", "dtype", "strides", "align")}
    return {
        "device": {name: winner.device[name] for name in ("name", "kind", "model", "arch")},
        "tensors": tensors | dict.fromkeys(absent),
        "ranges": _ranges(winner, others),
        "statics": statics,
        "scalars": sorted(row.keys() - described - statics.keys() - {"inputs"}),
        "config": winner.config,
        "time_us": winner.time_us,
    }


def _fit_to_ship(winners: Sequence[Stored], name_of: Callable[[Winner], str]) -> tuple[list[Winner], list[Report]]:
    """One of each name. The user's own come first, as in a call, and then the latest."""
    chosen: dict[str, Winner] = {}
    reports = []
    latest_first = sorted(winners, key=lambda each: each.winner.tuned_at if each.winner else "", reverse=True)
    for stored in sorted(latest_first, key=lambda each: (each.status != "current", each.shipped)):
        winner = stored.winner
        is_unjudged = stored.status == "unknown" and stored.path.parent.name not in registry.names()
        if winner is None or not (stored.status == "current" or is_unjudged):
            reports.append(Report.of(stored, "skipped", stored.reason))
        elif not is_of_our_tilelang(winner):
            reports.append(Report.of(stored, "skipped", "it was tuned with another version of TileLang"))
        elif chosen.setdefault(name_of(winner), winner) is winner:
            doubt = "its op was not imported, so it may be stale" if is_unjudged else None
            reports.append(Report.of(stored, "exported", doubt))
        elif not stored.shipped:
            reports.append(Report.of(stored, "skipped", "a later winner is for the same arguments"))
    if not chosen:
        cause = f"; {reports[0].op} {reports[0].id}: {reports[0].reason}" if reports else ""
        raise ArgumentError(f"there is nothing to export: no current winner matches the selection{cause}")
    return [*chosen.values()], reports


def _write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text.encode(), in_cache=False)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
