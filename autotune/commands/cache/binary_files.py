"""The descriptors in a cache's `binaries/`, and what can be told of each without loading it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ...core.versions import build_versions
from ...store.binaries import Binaries, Binary, is_intact, read_descriptor
from ...store.files import LaterFormatError
from .inventory import Stored

DESCRIPTOR_NAME, LIBRARY_NAME = r"[0-9a-f]{24}(\.\d)?\.json", r"[0-9a-f]{32}\.so"


@dataclass(frozen=True)
class BinaryFile:
    path: Path
    op: str | None = None
    binary: Binary | None = field(default=None, compare=False)
    later: bool = False  # a later release wrote it
    fault: str | None = None  # why it can never be loaded

    @property
    def key(self) -> str:
        return self.path.name.partition(".")[0]


def binaries_in(cache_dir: Path) -> list[BinaryFile]:
    folder, intact = Binaries(cache_dir).folder, cache(is_intact)
    found = []
    for path in sorted(path for path in folder.glob("*.json") if re.fullmatch(DESCRIPTOR_NAME, path.name)):
        try:
            binary, fault = Binary(path, read_descriptor(path)), None
            if not intact(binary.library):
                fault = "its library is missing or damaged"
            elif binary.descriptor.get("versions") != build_versions():
                fault = "built with another TileLang"
            elif "program" not in binary.descriptor:
                fault = "built by an earlier release"
            found.append(BinaryFile(path, binary.descriptor.get("op"), binary, fault=fault))
        except LaterFormatError:
            found.append(BinaryFile(path, later=True))
        except (ValueError, LookupError, TypeError):
            found.append(BinaryFile(path, fault="a damaged descriptor"))
        except FileNotFoundError:
            continue
    return found


def needed_by(winners: Iterable[Stored], files: Iterable[BinaryFile]) -> set[BinaryFile]:
    """Without an op's code its keys cannot be computed, so all of its binaries count."""
    wanted: dict[str, set[str | None]] = {}  # by key: the build that serves, or None if that cannot be told
    unknown = set()
    for stored in winners:
        if kernels := stored.kernels:
            for place in filter(None, [kernels, kernels.here() if kernels.device.kind == "cpu" else None]):
                for config in place.configs:
                    binary = place.binary(config)
                    wanted.setdefault(place.key(config), set()).add(binary.built_with if binary else None)
        elif stored.recorded:  # the other finalists are what it is checked against
            for each in stored.recorded.values():
                wanted.setdefault(each.descriptor["key"], set()).add(each.built_with)
        elif stored.status in ("unknown", "later"):
            unknown.add(stored.path.parent.name)

    def is_wanted(file: BinaryFile) -> bool:
        return not wanted.get(file.key, set()).isdisjoint(
            [None, file.binary and file.binary.descriptor.get("built_with")]
        )

    return {file for file in files if is_wanted(file) or file.op in unknown}
