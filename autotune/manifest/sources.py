"""Finds and parses manifest files. It does not import PyTorch, so input over a limit is refused at once."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..core import yamlfile
from ..core.errors import ManifestError
from ..core.yamltext import LimitError
from ..core.yamlvalues import Mistakes, Section, as_list
from . import sweeps

MOST_WORKLOADS = 100_000
LARGE_RUN = 1000  # above this many workloads, what takes a millisecond for each waits until the run starts
_SUFFIXES = (".yaml", ".yml", ".json")
_RESULTS = re.compile(rb'\{\s*"device":\s*\{[^{}]*\},\s*"versions":')  # how the JSON of `tune` and `bench` starts


@dataclass
class Sources:
    documents: list[yamlfile.Document] = field(default_factory=list)
    mistakes: Mistakes = field(default_factory=Mistakes)


_read_ahead: dict[tuple[Path, ...], Sources] = {}


def read_ahead(paths: Sequence[Path]) -> None:
    """For a command that has yet to import PyTorch. The next `read` of these paths takes the result."""
    sources = read(paths)
    _read_ahead.clear()
    _read_ahead[tuple(paths)] = sources


def read(paths: Sequence[Path]) -> Sources:
    """Raises if a limit is passed, or no file could be parsed."""
    if ready := _read_ahead.pop(tuple(paths), None):
        return ready
    sources, room = Sources(), MOST_WORKLOADS
    for path in files_of(paths, sources.mistakes):
        try:
            sources.documents.append(yamlfile.read(path, sources.mistakes))
            _lift_ops(sources.documents[-1].root)
            room = _room_after(sources.documents[-1].root, room)
        except ManifestError as error:
            sources.mistakes.add(error)
            if isinstance(error, LimitError):
                raise
    if not sources.documents:
        sources.mistakes.raise_any()
    return sources


def files_of(paths: Sequence[Path], mistakes: Mistakes) -> list[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        try:
            found = sorted(filter(_is_manifest, path.iterdir())) if path.is_dir() else [path]
        except OSError as error:
            mistakes.add(f"{path}: cannot be read: {error.strerror}")
            continue
        if path.suffix == ".py":
            cause = "a manifest is YAML. Name this file in one's `imports`, or tune a script with `autotune run`"
            mistakes.add(f"{path}: {cause}")
            continue
        if not found:
            mistakes.add(f"{path}: the folder has no {', '.join(_SUFFIXES)} file; folders inside it are not searched")
        for each in found:
            files.setdefault(os.path.realpath(each), each)
    return list(files.values())


def _is_manifest(path: Path) -> bool:
    name = path.name.lower()
    if not name.endswith(_SUFFIXES) or name.startswith(".") or name.endswith("schema.json") or not path.is_file():
        return False
    if name.endswith(".json"):
        with suppress(OSError), path.open("rb") as file:  # an unreadable file is reported when it is parsed
            start = file.read(4096)
            return bool(start) and not _RESULTS.match(start)  # `--json > results.json` makes the file first
    return True


def _lift_ops(root: Section) -> None:
    """TileOPs' single `ops_manifest.yaml` has its entries under `ops`."""
    ops = root.get("ops")
    if isinstance(ops, Section) and "workloads" not in ops and not (ops.keys() & root.keys()):
        del root["ops"]
        root.update(ops)
        root.lines = root.lines | ops.lines


def _room_after(root: Section, room: int) -> int:
    for entry in root.values():
        for row in as_list(entry.get("workloads")) if isinstance(entry, Section) else ():
            if isinstance(row, Section) and (room := room - sweeps.count(row, MOST_WORKLOADS)) < 0:
                cause = f"this row takes the run over the limit of {MOST_WORKLOADS:,} workloads; sweep fewer values"
                raise LimitError(f"{row.where('sweep')}: {cause}")
    return room
