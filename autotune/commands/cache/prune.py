"""`autotune cache prune`. It deletes only files with names that autotune gives, whatever folder it is pointed at."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...backends.request import Request
from ...core.errors import ArgumentError, AutotuneError, warn_once
from ...definition import registry
from ...store.binaries import Binaries
from ...store.files import LaterFormatError, Lock, parse_json, require_writable
from ...store.programs import installed_sources
from ...store.standing import FAILS
from ...store.trials import TrialLog, code_of
from ...store.winners import Winners, first_of, siblings
from .binary_files import LIBRARY_NAME, BinaryFile, binaries_in, needed_by
from .inventory import Stored, device_of, inspect, stored_winners, workload_lock, workload_of
from .selection import Selection

_WORKLOAD_FILE = r"[0-9a-f]{24}\.(jsonl|(\d+\.)?(json|rejected))"
_HASHED = r"[0-9a-f]{24}/[0-9a-f]{24}"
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
        for folder in ("trials", "winners"):  # a log is judged by its winners
            for path in self.selection.files(self.cache_dir / folder, "*"):
                if re.fullmatch(_WORKLOAD_FILE, path.name) and self._verdict(path):
                    with nullcontext() if self.dry_run else workload_lock(self.cache_dir, path):
                        if reason := self._verdict(path):  # a tuner may have renewed it while we waited
                            self._remove(path, reason)

    def _verdict(self, path: Path) -> str | None:
        if self.everything:
            return "selected with --all"
        if path.parent.name not in registry.names():
            return None
        if path.suffix == ".jsonl":
            return "stale trials" if self._holds_only_stale_trials(path) else None
        stored = inspect(path, Binaries(self.cache_dir))
        if path.suffix == ".rejected":
            shipped = first_of(Winners(self.cache_dir).folders[1].joinpath(*path.parts[-3:]))
            # One that names a shipped winner is the only record that this winner is wrong here.
            return None if stored.status in ("later", "unknown") or shipped.exists() else "a rejected winner"
        return f"a {stored.status} winner" if stored.status == "damaged" or _is_outdated(stored) else None

    def _holds_only_stale_trials(self, path: Path) -> bool:
        """A log does not say whose it is, or for which workload, so it goes only with its winners."""
        binaries, place = Binaries(self.cache_dir), (path.parts[-3], path.parent.name, path.stem)
        winners = [inspect(each, binaries) for each in siblings(Winners(self.cache_dir).folders[0].joinpath(*place))]
        if not winners or not all(map(_is_outdated, winners)) or any(map(_is_later, path.read_bytes().splitlines())):
            return False
        op, winner = registry.names()[place[1]], winners[0].winner
        assert winner is not None
        for trial in TrialLog(self.cache_dir, *place).read():
            with suppress(AutotuneError):
                request = Request.of(op, workload_of(winner, op), trial.config, device_of(winner))
                is_traceable = trial.status == "ok" and op.accepts(trial.config, request.workload, request.device, True)
                if is_traceable and trial.code.startswith(code_of(binaries.programs.of(request).program, None)):
                    return False
        return True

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
            libraries = {file.binary.library for file in kept if file.binary}
            for path in sorted(store.folder.glob("*.so")):
                if re.fullmatch(LIBRARY_NAME, path.name) and path not in libraries:
                    self._remove(path, "a library that no kernel needs")
            keys = {file.key for file in kept}
            for path in sorted(self.cache_dir.glob("proofs/*/*.jsonl")):
                if re.fullmatch(_HASHED, f"{path.parent.name}/{path.stem}") and path.parent.name not in keys:
                    self._remove(path, "the proof of a binary that is gone")

    def _doomed(self, binaries: list[BinaryFile]) -> Iterator[tuple[BinaryFile, str]]:
        if self.selection.device:  # a binary does not say which devices it serves
            return
        selected = [binary for binary in binaries if self.selection.covers_op(binary.op) and not binary.later]
        spare: set[BinaryFile] = set()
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
        for path in sorted(self.cache_dir.glob("programs/*/*.json")):
            if re.fullmatch(_HASHED, f"{path.parent.name}/{path.stem}") and path.parent.name != installed_sources():
                self._remove(path, "a trace of another release's kernel")
        for path, lock in self._locks():
            if lock:
                self._remove(path, "a lock that nobody holds")


def _is_outdated(stored: Stored) -> bool:
    """Surely of an imported op, and of no use to it. One that only needs checking again is worth keeping."""
    op = registry.names()[stored.path.parent.name]
    is_ours = stored.winner is not None and stored.winner.origin in (None, op.origin)
    return stored.status == "stale" and is_ours and not stored.runnable and not str(stored.reason).startswith(FAILS)


def _is_later(line: bytes) -> bool:
    try:
        parse_json(line)
    except ValueError as error:
        return isinstance(error, LaterFormatError)
    return False
