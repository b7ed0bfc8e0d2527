"""Which part of a cache a command works on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.device import KINDS, choose, kind_of
from ...core.errors import ArgumentError, suggest, warn_once
from ...definition import registry
from ...store.winners import Winners
from ..common import cache_folder, import_all
from ..options import CacheOptions


@dataclass(frozen=True)
class Selection:
    """It goes by the names of folders, so it also covers files that cannot be read."""

    ops: frozenset[str] = frozenset()
    device: str | None = None  # a kind, or a part of a device's name

    @classmethod
    def checked(cls, ops: Sequence[str], device: str | None, folders: Iterable[Path]) -> Selection:
        """`folders` hold `<device>/<op>/`. A name that neither they nor the registry know is a mistake."""
        stored = [path for folder in folders for path in folder.glob("*/*") if path.is_dir()]
        names = {path.name: path.name for path in stored} | {name: op.name for name, op in registry.names().items()}
        for name in ops:
            if name not in names:
                raise ArgumentError(f"unknown op {name!r}; {suggest(name, names)}")
        if device is not None and device.startswith("cuda:"):
            device = choose(device).name
        elif device is not None and device not in KINDS:
            typed, device = device, re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")
            devices = {path.parent.name for path in stored}
            if not device or not any(device in name for name in devices):
                raise ArgumentError(f"nothing is stored for a device {typed!r}; {suggest(device, [*KINDS, *devices])}")
        return cls(frozenset(names[name] for name in ops), device)

    @classmethod
    def in_cache(cls, folder: Path, ops: Sequence[str], device: str | None) -> Selection:
        winners = Winners(folder)
        return cls.checked(ops, device, [winners.folder, *winners.shipped_folders(), folder / "trials"])

    def covers_op(self, op: str | None) -> bool:
        return not self.ops or op in self.ops

    def files(self, folder: Path, pattern: str) -> list[Path]:
        paths = sorted(folder.glob(f"*/*/{pattern}"))
        return [path for path in paths if self.covers_op(path.parent.name) and self._covers(path.parent.parent.name)]

    def _covers(self, device_name: str) -> bool:
        if self.device in KINDS:
            return kind_of(device_name) == self.device
        return self.device is None or self.device in device_name


def open_folder(options: CacheOptions, may_be_new: bool = False) -> Path:
    """The cache folder, once the files that define its ops have run."""
    folder = cache_folder(options.cache_dir)
    import_all(options.imports)
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"the cache folder {folder} is a file")
    if not folder.exists() and not may_be_new:
        warn_once(f"the cache folder {folder} does not exist")
    return folder


def opened(options: CacheOptions, may_be_new: bool = False) -> tuple[Path, Selection]:
    folder = open_folder(options, may_be_new)
    return folder, Selection.in_cache(folder, options.ops, options.device)
