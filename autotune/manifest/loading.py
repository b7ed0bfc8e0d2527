"""Reads manifests, and reports all of their mistakes at once."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.device import Device
from ..core.errors import ArgumentError, ManifestError, suggest, warn_once
from ..core.yamlvalues import Mistakes, Section, shown
from ..definition import registry
from ..definition.op import Op
from . import ids, sources, spellings
from .document import Reader
from .entries import Entry
from .imports import import_ops
from .keys import FileKeys
from .validation import validated

__all__ = ["Entry", "Manifest", "load", "load_all"]

_RUN_WIDE = ("time_limit", "jobs")


@dataclass
class Manifest:
    """One file or several. `tuning` is what holds for the whole run; `conflicts` has a message by disputed option."""

    name: str
    entries: list[Entry] = field(default_factory=list)
    tuning: dict[str, Any] = field(default_factory=dict)
    conflicts: dict[str, str] = field(default_factory=dict)

    def select(self, ops: Sequence[str], tags: Sequence[str], text: str | None) -> list[Entry]:
        wanted, tagged = {registry.find(name).name for name in ops}, set(map(spellings.text, tags))
        text = unicodedata.normalize("NFC", text or "")
        chosen = [
            entry
            for entry in self.entries
            if (not wanted or entry.op.name in wanted)
            and (not tagged or tagged.intersection(entry.tags))
            and (text in f"{entry.op.name} {entry.id}" or text in f"{entry.op.name} {entry.alias}")
        ]
        known = {tag for entry in self.entries for tag in entry.tags}
        hints = [f"no row has the tag {tag!r}; {suggest(tag, known)}" for tag in sorted(tagged - known)]
        if not chosen:
            raise ArgumentError("; ".join([f"no workload of {self.name} matches the selection", *hints]))
        for hint in hints:
            warn_once(hint)
        return chosen


def load(path: Path, device: Device) -> Manifest:
    return load_all([path], device)


def load_all(paths: Sequence[Path], device: Device, ops: Sequence[str] = (), skip_unknown: bool = False) -> Manifest:
    """`paths` are files and folders. With `ops`, rows that cannot give a workload of those ops are not read."""
    if not paths:
        raise ArgumentError("give at least one manifest")
    found = sources.read(paths)
    roots = [document.root for document in found.documents]
    heads = [_file_keys(root, found.mistakes) for root in roots]
    known = _import_all(roots, heads, found.mistakes)
    reader = Reader(known, device, [registry.find(name) for name in ops], skip_unknown, found.mistakes, [])
    tunings = [head.tuning.model_dump(exclude_unset=True) for head in heads]
    by_file = [reader.entries(document) for document in found.documents]
    found.mistakes.raise_any()
    if reader.left_out:
        warn_once(f"left out the unknown ops {', '.join(map(shown, reader.left_out))}")
    if not any(by_file) and not ops:
        cause = "the manifest lists no workloads" + (" of a known op" if reader.left_out else "")
        raise ManifestError("\n".join(f"{root.path}:1: {cause if root else 'the file is empty'}" for root in roots))

    manifest = Manifest(", ".join(map(str, paths)))
    _merge_tuning(manifest, roots, tunings)
    names = ids.made_distinct([(entry.id, entry.workload) for entries in by_file for entry in entries])
    for entries, tuning in zip(by_file, tunings, strict=True):
        own = {key: value for key, value in tuning.items() if key not in manifest.tuning}
        for entry in entries:
            name, alias = next(names)
            is_changed = own or alias or name != entry.id
            manifest.entries.append(replace(entry, id=name, alias=alias, tuning=own) if is_changed else entry)
    return manifest


def _file_keys(root: Section, mistakes: Mistakes) -> FileKeys:
    given = {key: root[key] for key in FileKeys.model_fields if root.get(key) is not None}
    return validated(FileKeys, given, root, mistakes)


def _import_all(roots: list[Section], heads: list[FileKeys], mistakes: Mistakes) -> Mapping[str, Op]:
    """The ops that exist once every file's imports have run."""
    failures, meant = Mistakes(), []
    before = {} if all(head.imports for head in heads) else registry.names()
    built_in = {name: op for name, op in before.items() if registry.is_built_in(op)}
    for root, head in zip(roots, heads, strict=True):
        for name in head.imports:
            with failures.collecting(root, "imports"):
                import_ops(name.strip().replace("\\", "/"), root.path.parent)
        meant.append(registry.names() if head.imports else built_in)
    if failures:  # at once: every op of a failed import would be one more mistake
        Mistakes(mistakes | failures).raise_any()
    known = registry.names()
    for root, own in zip(roots, meant, strict=True):
        for name in root.keys() - FileKeys.model_fields.keys():
            if name in own and own[name] is not known.get(name):
                mistakes.add(root.error(name, f"another manifest imports another op called {name}; rename one"))
    return known


def _merge_tuning(manifest: Manifest, roots: list[Section], tunings: list[dict[str, Any]]) -> None:
    first: dict[str, str] = {}
    for root, tuning in zip(roots, tunings, strict=True):
        for key, value in tuning.items():
            if key not in _RUN_WIDE and any(other.get(key) != value for other in tunings):
                continue
            place = root["tuning"].where(key)
            if manifest.tuning.setdefault(key, value) != value:
                fix = f"a run has only one, so make them agree or pass --{key.replace('_', '-')}"
                manifest.conflicts[key] = (
                    f"{place}: {key} is {value:g}, but {manifest.tuning[key]:g} at {first[key]}; {fix}"
                )
            first.setdefault(key, place)
