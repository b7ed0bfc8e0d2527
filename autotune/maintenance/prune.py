"""`autotune cache prune`. It deletes only files with names that autotune gives, whatever folder it is pointed at."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..definition import registry
from ..definition.op import Op
from ..errors import ArgumentError, warn_once
from ..store.binaries import Binaries
from ..store.files import LaterFormatError, Lock, parse_json, require_writable
from ..store.winners import Winners
from .binary_files import LIBRARY_NAME, Binary, binaries_in, needed_by
from .inventory import inspect, stored_winners, workload_lock
from .merge import is_current_code
from .selection import Selection

_WORKLOAD_FILE = r"[0-9a-f]{24}\.(json|jsonl|(\d+\.)?rejected)"
_ABANDONED_SECONDS = 600  # a younger temporary file may still have its writer


@dataclass(frozen=True)
class Removal:
    path: str  # inside the cache folder
    bytes: int
    reason: str


@dataclass
class Pruning:
    cache_dir: Path
    selection: Selection
    dry_run: bool = False
    stale: bool = False
    unused: bool = False
    everything: bool = False
    removed: list[Removal] = field(default_factory=list)

    def execute(self) -> None:
        if self.everything and self.selection == Selection():
            raise ArgumentError("--all deletes winners, so say whose with --op or --device")
        if not any((self.cache_dir / name).is_dir() for name in ("winners", "trials", "binaries", "locks")):
            return
        if not self.dry_run:
            require_writable(self.cache_dir)
        self._prune_workloads()
        self._prune_binaries()
        self._prune_leftovers()

    def _remove(self, path: Path, reason: str) -> None:
        with suppress(FileNotFoundError):
            size = path.lstat().st_size
            if not self.dry_run:
                path.unlink()
            self.removed.append(Removal(str(path.relative_to(self.cache_dir)), size, reason))

    def _prune_workloads(self) -> None:
        if not (self.stale or self.everything):
            return
        for folder in ("winners", "trials"):
            for path in self.selection.files(self.cache_dir / folder, "*"):
                if re.fullmatch(_WORKLOAD_FILE, path.name) and self._verdict(path):
                    with nullcontext() if self.dry_run else workload_lock(self.cache_dir, path):
                        if reason := self._verdict(path):  # a tuner may have renewed it while we waited
                            self._remove(path, reason)

    def _verdict(self, path: Path) -> str | None:
        if self.everything:
            return "selected with --all"
        if (op := registry.names().get(path.parent.name)) is None:
            return None
        if path.suffix == ".jsonl":
            return None if any(_may_be_current(op, line) for line in path.read_bytes().splitlines()) else "stale trials"
        stored = inspect(path)
        if path.suffix == ".rejected":
            shipped = Winners(self.cache_dir).folders[1].joinpath(*path.parts[-3:]).with_suffix(".json")
            # One that names a shipped winner is the only record that this winner is wrong here.
            return None if stored.status == "later" or shipped.exists() else "a rejected winner"
        # One that only needs checking against a new tolerance is worth keeping.
        return f"a {stored.status} winner" if stored.status in ("stale", "damaged") and not stored.runnable else None

    def _prune_binaries(self) -> None:
        store = Binaries(self.cache_dir)
        with nullcontext() if self.dry_run else store.folder_lock(shared=False):
            binaries = binaries_in(self.cache_dir)
            doomed = dict(self._doomed(binaries))
            for binary, reason in doomed.items():
                self._remove(binary.path, reason)
            kept = [binary for binary in binaries if binary not in doomed]
            if any(binary.later for binary in kept):  # we cannot tell which libraries those need
                return
            libraries = {binary.library for binary in kept}
            for path in sorted(store.folder.glob("*.so")):
                if re.fullmatch(LIBRARY_NAME, path.name) and path not in libraries:
                    self._remove(path, "a library that no kernel needs")

    def _doomed(self, binaries: list[Binary]) -> Iterator[tuple[Binary, str]]:
        if self.selection.device:  # a binary does not say which devices it serves
            return
        selected = [binary for binary in binaries if self.selection.covers_op(binary.op) and not binary.later]
        spare: set[Binary] = set()
        if (self.unused or self.everything) and any(lock is None for _, lock in self._locks()):
            warn_once("a process is tuning or building in this cache, so the binaries that no winner needs are kept")
        elif self.everything:
            spare = set(selected)
        elif self.unused:
            needed = needed_by(stored_winners(self.cache_dir, Selection()), selected)
            spare = {binary for binary in selected if binary not in needed and binary.op in registry.names()}
        for binary in selected:
            if binary.fault or binary in spare:
                yield binary, binary.fault or ("selected with --all" if self.everything else "a kernel of no winner")

    def _locks(self) -> Iterator[tuple[Path, Lock | None]]:
        """Each workload's and binary's lock, held for the moment; None for one that another process holds."""
        for path in sorted((self.cache_dir / "locks").glob("*.lock")):
            if re.fullmatch(r"(.+-)?[0-9a-f]{24}\.lock", path.name):
                lock = Lock(path)
                try:
                    yield path, lock if lock.acquire(wait=False) else None
                finally:
                    lock.release()

    def _prune_leftovers(self) -> None:
        for pattern in ("binaries/.*.tmp", "winners/*/*/.*.tmp", "trials/*/*/.*.tmp"):
            for path in sorted(self.cache_dir.glob(pattern)):
                with suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                        self._remove(path, "a left-over temporary file")
        for path, lock in self._locks():
            if lock:
                self._remove(path, "a lock that nobody holds")


def _may_be_current(op: Op, line: bytes) -> bool:
    try:
        return is_current_code(op, str(parse_json(line).get("code")))
    except LaterFormatError:
        return True
    except ValueError:
        return False
