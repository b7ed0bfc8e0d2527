"""Finds and parses manifest files. It does not import PyTorch, so input over a limit is refused at once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .. import yamlfile
from ..errors import ManifestError
from ..yamltext import LimitError
from ..yamlvalues import Mistakes, Section, as_list
from . import sweeps

MOST_WORKLOADS = 100_000
_SUFFIXES = (".yaml", ".yml", ".json")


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
    for path in _files(paths, sources.mistakes):
        try:
            sources.documents.append(yamlfile.read(path, sources.mistakes))
            room = _room_after(sources.documents[-1].root, room)
        except ManifestError as error:
            sources.mistakes.add(error)
            if isinstance(error, LimitError):
                raise
    if not sources.documents:
        sources.mistakes.raise_any()
    return sources


def _files(paths: Sequence[Path], mistakes: Mistakes) -> list[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        try:
            found = sorted(filter(_is_manifest, path.iterdir())) if path.is_dir() else [path]
        except OSError as error:
            mistakes.add(f"{path}: cannot be read: {error.strerror}")
            continue
        if not found:
            mistakes.add(f"{path}: the folder has no {', '.join(_SUFFIXES)} file; folders inside it are not searched")
        for each in found:
            files.setdefault(os.path.realpath(each), each)
    return list(files.values())


def _is_manifest(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_SUFFIXES) and not name.startswith(".") and not name.endswith("schema.json") and path.is_file()


def _room_after(root: Section, room: int) -> int:
    for entry in root.values():
        for row in as_list(entry.get("workloads")) if isinstance(entry, Section) else ():
            if isinstance(row, Section) and (room := room - sweeps.count(row, MOST_WORKLOADS)) < 0:
                cause = f"this row takes the run over the limit of {MOST_WORKLOADS:,} workloads; sweep fewer values"
                raise LimitError(f"{row.where('sweep')}: {cause}")
    return room
