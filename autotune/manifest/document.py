"""The ops of one manifest file, and under each its `space` and `workloads`."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..core.device import Device
from ..core.errors import suggest
from ..core.yamlfile import Document
from ..core.yamlvalues import Items, Mistakes, Section, as_list, shown
from ..definition.op import Op
from ..definition.spacefile import Knobs, read_knobs
from . import overrides, tileops
from .also import with_its_equals
from .entries import Entry, Rehearsals, read_entries
from .keys import ROW_KEYS, FileKeys

_FILE_KEYS = tuple(FileKeys.model_fields)
_IGNORED = ("$schema", "adts")  # an editor's key in JSON, and TileOPs' shared types
_ENTRY_KEYS = ("workloads", "space")


@dataclass
class Reader:
    """`wanted` are the ops that were asked for, if any. `left_out` gains those that `skip_unknown` excuses."""

    known: Mapping[str, Op]
    device: Device
    wanted: Collection[Op]
    skip_unknown: bool
    mistakes: Mistakes
    left_out: list[str]
    rehearsals: Rehearsals = field(default_factory=Rehearsals)

    def entries(self, document: Document) -> list[Entry]:
        root = document.root
        read = [(op, root[name], list(self._entries_of(op, name, root[name]))) for name, op in self._ops(document)]
        everything = [entry for _, _, entries in read for entry in entries]
        spaces = [self._space(op, section, [*entries, *everything]) for op, section, entries in read]
        # A backward workload takes the space that the file gives to its own op.
        by_op = {op: space for (op, _, _), space in zip(read, spaces, strict=True) if space}
        return [
            replace(entry, overrides=knobs) if (knobs := space if entry.op is op else by_op.get(entry.op)) else entry
            for (op, _, entries), space in zip(read, spaces, strict=True)
            for entry in entries
        ]

    def _ops(self, document: Document) -> Iterator[tuple[str, Op]]:
        root = document.root
        for name, entry in root.items():
            if name in (*_FILE_KEYS, *_IGNORED):
                continue
            if name not in self.known:
                self._unknown(document, name)
            elif isinstance(entry, Section):
                yield name, self.known[name]
            elif entry:
                self.mistakes.add(root.error(name, f"{name} needs `workloads:` under it, and its rows under that"))

    def _unknown(self, document: Document, name: str) -> None:
        root, entry = document.root, document.root[name]
        has_rows = isinstance(entry, Section) and "workloads" in entry
        if not has_rows and (near := _near(name, _FILE_KEYS)):
            self.mistakes.add(root.error(name, f"unknown key {name!r}; did you mean {near!r}?"))
        elif not has_rows and name in document.anchoring:
            return  # it only holds what other entries refer to
        elif name in _ENTRY_KEYS:
            self.mistakes.add(root.error(name, f"{name} belongs under an op's name; indent it there"))
        elif self.skip_unknown:
            self.left_out.append(name)
        elif not self.wanted:
            near = _near(name, self.known, cutoff=0.8)
            hint = f"did you mean {near!r}?" if near else suggest(name, self.known)
            others = "" if near else " (`imports` adds ops, and --skip-unknown leaves them out)"
            self.mistakes.add(root.error(name, f"unknown op {name!r}; {hint}{others}"))

    def _entries_of(self, op: Op, name: str, entry: Section) -> Iterator[Entry]:
        self._check_keys(op, entry)
        implied = getattr(op.rows, "by_alias", {}).get(name, {})
        rows, signature = entry.get("workloads"), tileops.signature_of(entry)
        lines = rows.lines if isinstance(rows, Items) else [entry.lines.get("workloads", entry.line)]
        for row, line in zip(as_list(rows), lines, strict=False):
            if not row:
                continue
            if not isinstance(row, Section):
                cause = f"each workload must be a mapping, as in `- {{x_shape: [8, 64]}}`; not {shown(row)}"
                self.mistakes.add(f"{entry.path}:{line}: {cause}")
            elif not self.wanted or op in self.wanted or _has_direction(row) or "also" in row:
                with self.mistakes.collecting(row, None):
                    for plain in tileops.plain_rows(signature, row):
                        plain = plain.with_values(implied | plain) if implied else plain
                        for called, each in with_its_equals(op, plain, self.known):
                            yield from read_entries(called, each, self.mistakes, self.rehearsals)

    def _check_keys(self, op: Op, entry: Section) -> None:
        """TileOPs' files have other keys, so only one of ours, misspelt or misplaced, is a mistake."""
        for key in entry:
            if key in _ENTRY_KEYS:
                continue
            if near := _near(key, _ENTRY_KEYS):
                self.mistakes.add(entry.error(key, f"unknown key {key!r}; did you mean {near!r}?"))
            elif key in _FILE_KEYS or key in self.known:
                self.mistakes.add(entry.error(key, f"{key} belongs at the top level; remove its indentation"))
            elif key in ROW_KEYS or key.endswith("_shape") or key in op.names:
                self.mistakes.add(entry.error(key, f"{key} belongs in a row; move it into one under `workloads:`"))

    def _space(self, op: Op, section: Section, entries: list[Entry]) -> Knobs:
        knobs = read_knobs(section, "space", self.mistakes)
        sample = next((entry for entry in entries if entry.op is op), None) if knobs else None
        if sample is not None:
            with self.mistakes.collecting(section, "space"):
                return overrides.checked(op, section["space"], knobs, sample.workload, self.device, self.mistakes)
        return {}


def _has_direction(row: Section) -> bool:
    """Then it may give workloads of another op."""
    return "direction" in row or (isinstance(row.get("sweep"), Section) and "direction" in row["sweep"])


def _near(word: str, known: Collection[str], cutoff: float = 0.75) -> str | None:
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[near[0]] if near else None
