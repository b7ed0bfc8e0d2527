"""The descriptors in a cache's `binaries/`, and what can be told of each without loading it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..definition import registry
from ..store.binaries import Binaries, build_versions, is_intact, op_of, read_descriptor
from ..store.files import LaterFormatError
from .inventory import Stored

DESCRIPTOR_NAME, LIBRARY_NAME = r"[0-9a-f]{24}\.json", r"[0-9a-f]{32}\.so"


@dataclass(frozen=True)
class Binary:
    path: Path
    op: str | None = None
    library: Path | None = None
    later: bool = False  # a later release wrote it
    fault: str | None = None  # why it can never be loaded


def binaries_in(cache_dir: Path) -> list[Binary]:
    folder, intact, ops = Binaries(cache_dir).folder, cache(is_intact), registry.names()
    found = []
    for path in sorted(path for path in folder.glob("*.json") if re.fullmatch(DESCRIPTOR_NAME, path.name)):
        try:
            descriptor = read_descriptor(path)
            op, library, fault = op_of(descriptor), folder / Path(descriptor["library"]).name, None
            if not intact(library):
                fault = "its library is missing or damaged"
            elif descriptor.get("versions", build_versions()) != build_versions():
                fault = "built with another TileLang"
            elif op in ops and all(each.hash != descriptor["template_hash"] for each in ops[op].templates):
                fault = "its template has changed"
            found.append(Binary(path, op, library, fault=fault))
        except LaterFormatError:
            found.append(Binary(path, later=True))
        except (ValueError, LookupError, TypeError):
            found.append(Binary(path, fault="a damaged descriptor"))
        except FileNotFoundError:
            continue
    return found


def needed_by(winners: Iterable[Stored], binaries: Iterable[Binary]) -> set[Binary]:
    """Without an op's code its keys cannot be computed, so all of its binaries count."""
    keys, unknown = set(), set()
    for stored in winners:
        if runnable := stored.runnable:
            places = [runnable, runnable.here() if runnable.device.kind == "cpu" else None]
            keys |= {place.key(config) for place in places if place for config in runnable.configs}
        elif stored.status in ("unknown", "later"):
            unknown.add(stored.path.parent.name)
    return {binary for binary in binaries if binary.path.stem in keys or binary.op in unknown}
