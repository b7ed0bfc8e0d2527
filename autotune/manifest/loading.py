"""Reads a manifest, and reports all of its mistakes at once."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import yamlfile
from ..definition import registry
from ..definition.op import STRATEGY, Op
from ..definition.spacefile import read_knobs
from ..device import KINDS, Device
from ..errors import ArgumentError, AutotuneError, ManifestError, suggest
from ..tuning.options import Options
from ..workload import Workload
from ..yamlfile import Section, as_list
from .imports import import_ops
from .rows import read_row

_ENTRY_KEYS = ("workloads", "space")


@dataclass(frozen=True)
class Entry:
    """A workload, and what its manifest says about tuning it."""

    op: Op
    id: str
    workload: Workload
    overrides: dict[str, list[Any]] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    devices: tuple[str, ...] = KINDS
    inputs: str | None = None
    calls: int = 1


@dataclass
class Manifest:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    tuning: dict[str, Any] = field(default_factory=dict)

    def select(self, ops: Sequence[str], tags: Sequence[str], text: str | None) -> list[Entry]:
        wanted = {registry.find(name).name for name in ops}
        chosen = [
            entry
            for entry in self.entries
            if (not wanted or entry.op.name in wanted)
            and (not tags or set(tags) & set(entry.tags))
            and (text or "") in f"{entry.op.name} {entry.id}"
        ]
        if not chosen:
            raise ArgumentError(f"no workload of {self.path} matches the selection")
        return chosen


def load(path: Path, device: Device) -> Manifest:
    document, manifest = yamlfile.read(path), Manifest(path)
    mistakes: dict[str, None] = {}

    @contextmanager
    def collecting(section: Section, key: Any) -> Iterator[None]:
        try:
            yield
        except AutotuneError as error:
            mistakes[str(error if isinstance(error, ManifestError) else section.error(key, str(error)))] = None

    for name in as_list(document.get("imports")):
        try:
            import_ops(str(name), path.parent)
        except ArgumentError as error:  # at once: every op of a failed import would be one more mistake
            raise document.error("imports", str(error)) from None
    with collecting(document, "tuning"):
        manifest.tuning = _read_tuning(document)
    taken: Counter[tuple[str, str]] = Counter()
    for name in [key for key in document if key not in ("imports", "tuning")]:
        with collecting(document, name):
            op, entry = _find_op(document, name), _read_entry(document, name)
            overrides = read_knobs(entry, "space") if entry.get("space") is not None else {}
            first = len(manifest.entries)
            for section in entry["workloads"]:
                with collecting(section, None):
                    for row in read_row(op, section):
                        taken[op.name, row.name] += 1
                        count = taken[op.name, row.name]
                        unique = row.name if count == 1 else f"{row.name}-{count}"
                        manifest.entries.append(
                            Entry(op, unique, row.workload, overrides, row.tags, row.devices, row.inputs, row.calls)
                        )
            if overrides and len(manifest.entries) > first:
                _check_overrides(op, entry["space"], manifest.entries[first].workload, device)
    if mistakes:
        raise ManifestError("\n".join(mistakes))
    if not manifest.entries:
        raise document.error(None, "the manifest lists no workloads")
    return manifest


def _read_tuning(document: Section) -> dict[str, Any]:
    section = document.get("tuning")
    if section is None:
        return {}
    if not isinstance(section, Section):
        raise document.error("tuning", "tuning must be a mapping, as in `tuning: {trials: 48, seed: 0}`")
    for key, value in section.items():
        if key not in Options.IN_MANIFEST:
            raise section.error(key, f"unknown key {key!r} under tuning; {suggest(key, Options.IN_MANIFEST)}")
        try:
            Options.merged({key: value})
        except ArgumentError as error:
            raise section.error(key, str(error)) from None
    return dict(section)


def _find_op(document: Section, name: str) -> Op:
    known = registry.names()
    if name not in known:
        raise document.error(name, f"unknown op {name!r}; {suggest(name, [*known, 'imports', 'tuning'])}")
    return known[name]


def _read_entry(document: Section, name: str) -> Section:
    entry = document[name]
    if not isinstance(entry, Section):
        raise document.error(name, f"{name} needs `workloads:` under it")
    for key in entry:  # TileOPs' files have other keys, so only a near miss of ours is a mistake
        if key not in _ENTRY_KEYS and (near := difflib.get_close_matches(key, _ENTRY_KEYS, n=1, cutoff=0.75)):
            raise entry.error(key, f"unknown key {key!r}; did you mean {near[0]!r}?")
    if "workloads" not in entry:
        raise document.error(name, f"{name} needs `workloads:` under it")
    entry["workloads"] = [row for row in as_list(entry["workloads"]) if row is not None]
    if not all(isinstance(row, Section) for row in entry["workloads"]):
        raise entry.error(
            "workloads", "each workload must be a mapping, as in `- {x_shape: [8, 64], dtypes: [float16]}`"
        )
    return entry


def _check_overrides(op: Op, section: Section, workload: Workload, device: Device) -> None:
    """A knob of another kind of device is no mistake: one manifest serves both."""
    declared: dict[str, list[Any]] = {STRATEGY: [template.name for template in op.templates]}
    for template in op.templates:
        for knob, values in template.knobs(workload, device).items():
            declared.setdefault(knob, []).extend(values)
    for knob, values in section.items():
        if knob not in declared:
            raise section.error(knob, f"{op.name} has no knob {knob!r}; {suggest(knob, declared)}")
        for value in as_list(values):
            if knob == STRATEGY and value not in declared[knob]:
                raise section.error(knob, f"{op.name} has no strategy {value!r}; {suggest(value, declared[knob])}")
            kinds = {type(each) for each in declared[knob]}
            if type(value) not in kinds and not (type(value) is int and float in kinds):
                raise section.error(knob, f"the knob {knob} takes values like {declared[knob][0]!r}, not {value!r}")
