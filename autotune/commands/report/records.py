"""What the report knows of each workload, gathered from the cache, the manifests and a benchmark."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.device import choose
from ...core.errors import ArgumentError, UnsupportedError, warn_once
from ...manifest.loading import Entry
from ...manifest.names import Named, told_apart
from ...store import unfinished
from ...store.winners import Winner, first_of
from ..bench.document import Document, describe_hardware
from ..bench.results import BenchResult
from ..cache.inventory import Stored, named, named_winner, stored_winners
from ..cache.selection import Selection

UNNAMED = "unnamed-"


@dataclass
class Record:
    op: str
    id: str
    key: str | None
    stored: Stored | None = None
    log: Path | None = None
    measured: BenchResult | None = None
    sizes: Mapping[str, int] | None = None  # the dynamic ones of its manifest's row
    origin: str | None = None  # of its op, if it has no winner to say
    call: Mapping[str, Any] | None = None  # of a drop-in, likewise

    @property
    def winner(self) -> Winner | None:
        return self.stored.winner if self.stored else None


@dataclass
class Section:
    """The workloads of one device."""

    name: str
    records: list[Record] = field(default_factory=list)
    bench: Document | None = None

    @property
    def known(self) -> int:
        """How many have a winner, a trial or a time. A manifest lists the others too."""
        return sum(bool(each.stored or each.log or each.measured) for each in self.records)

    @property
    def hardware(self) -> str:
        from_winners = (each.winner.device for each in self.records if each.winner)
        device = self.bench.device.to_json() if self.bench else next(from_winners, None)
        return describe_hardware(device) if device else self.name


def gather(
    cache_dir: Path, selection: Selection, entries: Sequence[Entry] | None, bench: Document | None, match: str | None
) -> list[Section]:
    """With no `entries`, all that is stored. The benchmark's device comes first, and then those with most workloads."""
    by_device = _stored_records(cache_dir, selection, bench)
    if bench:
        if selection.device and bench.device.name not in by_device:
            raise ArgumentError(f"the benchmark is of {bench.hardware}, and --device selects nothing of that device")
        by_device.setdefault(bench.device.name, {})
    sections = []
    for name, known in by_device.items():
        section = Section(name, bench=bench if bench and bench.device.name == name else None)
        if entries is None:
            section.records = sorted(known.values(), key=_by_size)
        else:
            section.records = list(_listed(entries, known, "cuda" if name.endswith("sm") else "cpu"))
        if section.bench:
            _add_benchmark(section, section.bench, selection if entries is None else None)
        if entries is None and match:
            section.records = [each for each in section.records if _matches(each, match)]
        if section.known:
            sections.append(section)
    return sorted(sections, key=lambda section: (section.bench is None, -section.known))


def _stored_records(cache_dir: Path, selection: Selection, bench: Document | None) -> dict[str, dict[str, Record]]:
    logs = selection.files(cache_dir / "trials", "*.jsonl")
    winners = stored_winners(cache_dir, selection)
    # Shipped winners count only for devices that the reader has to do with.
    devices = {path.parts[-3] for path in (*logs, *(each.path for each in winners if not each.shipped))}
    devices |= {bench.device.name} if bench else set()
    with suppress(UnsupportedError):
        devices.add(choose(None).name)
    found: dict[str, dict[str, Record]] = {}

    def record_at(path: Path) -> Record:
        records = found.setdefault(path.parts[-3], {})
        key = first_of(path).stem
        return records.setdefault(key, Record(path.parent.name, f"{UNNAMED}{key}", key))

    for stored in winners:
        if stored.winner is None:
            warn_once(f"ignoring {stored.path}: {stored.reason}")
        elif selection.device or stored.path.parts[-3] in devices:
            record = record_at(stored.path)
            if record.stored is None or (stored.status == "current" != record.stored.status):  # as dispatch chooses
                record.stored, record.id = stored, stored.name
    for path in logs:
        record_at(path).log = path
    described = {each.winner.key: named_winner(each.winner) for each in winners if each.winner}
    for records in found.values():
        _name_unfinished([each for each in records.values() if each.stored is None], described)
    return found


def _name_unfinished(records: Sequence[Record], described: Mapping[str, Named]) -> None:
    """By the note that a search with no winner leaves, or else by another device's winner."""
    known = [(each, found) for each in records if (found := _noted(each) or described.get(each.key or ""))]
    names = told_apart([*(found for _, found in known), *described.values()])
    for (record, _), name in zip(known, names, strict=False):
        record.id = name


def _noted(record: Record) -> Named | None:
    with suppress(LookupError, TypeError, ValueError, AttributeError, StopIteration):
        if record.log and (note := unfinished.note_on(record.log)):
            record.origin, record.call = note["origin"], note.pop("call", None)
            return named(**note)
    return None


def _matches(record: Record, text: str) -> bool:
    """By the name that `cache list` gives it too, which a benchmark's label may have replaced."""
    names = [record.id, record.stored.name if record.stored else f"{record.key}"]
    return any(text in f"{record.op} {name}" for name in names)


def _by_size(record: Record) -> tuple[str, int, str]:
    """A stored workload's id starts with its first tensor's shape."""
    sizes = record.id.partition("-")[0].split("x")
    return record.op, math.prod(int(size) for size in sizes if size.isdecimal()), record.id


def _listed(entries: Sequence[Entry], known: dict[str, Record], kind: str) -> Iterable[Record]:
    for entry in entries:
        if kind in entry.devices:
            key = entry.workload.ranged().key
            key = entry.workload.key if key not in known and entry.workload.key in known else key
            record = known.get(key) or Record(entry.op.name, entry.id, key)
            yield replace(record, id=entry.id, sizes=entry.workload.dynamic_sizes)


def _add_benchmark(section: Section, bench: Document, selection: Selection | None) -> None:
    """With a `selection` there is no manifest, so the benchmark gives the labels, and workloads that have no winner."""
    rows = bench.counterparts(section.records)
    for record, row in zip(section.records, rows, strict=True):
        record.measured = row
        if row and selection:
            record.id = row.id
    if selection:
        met = set(map(id, rows))
        others = [row for row in bench.results if row.status == "measured" and id(row) not in met]
        if not all(row.key for row in others):
            warn_once("the benchmark's rows have no keys; name its manifest, so that they can be matched by id")
        known = {record.key: record for record in section.records}  # several sizes may share a winner
        section.records += [
            replace(known.get(row.key) or Record(row.op, row.id, row.key), id=row.id, measured=row)
            for row in others
            if row.key and selection.covers_op(row.op)
        ]
        section.records.sort(key=lambda record: record.op)
        _tell_apart(section.records)


def _tell_apart(records: Sequence[Record]) -> None:
    """A benchmark's label may be the name of another workload in the cache."""
    stored = [(each, replace(named_winner(each.winner), name=each.id)) for each in records if each.winner]
    for (record, _), name in zip(stored, told_apart([found for _, found in stored]), strict=True):
        record.id = name
