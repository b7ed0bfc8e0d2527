"""`autotune cache prune`. It deletes only files with names that autotune gives, whatever folder it is pointed at."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...backends.request import Request
from ...core.errors import ArgumentError, AutotuneError, warn_once
from ...definition import registry
from ...runtime.native import compiling
from ...store import unfinished
from ...store.binaries import Binaries
from ...store.files import LaterFormatError, Lock, parse_json, require_writable
from ...store.programs import installed_sources
from ...store.trials import UNTRACED, Trial, TrialLog, code_of
from ...store.winners import SHORT, Winner, Winners, siblings
from ..options import PruneOptions
from .binary_files import LIBRARY_NAME, BinaryFile, binaries_in, needed_by
from .inventory import Stored, device_of, fatal_to_inspect, inspect, stored_winners, workload_lock, workload_of
from .selection import Selection, opened

_WORKLOAD_FILE = r"[0-9a-f]{24}\.(jsonl|(\d+\.)?(json|rejected))"
_HASHED = r"[0-9a-f]{24}/[0-9a-f]{24}"
_ABANDONED_SECONDS = 600  # a younger temporary file may still have its writer


@dataclass(frozen=True)
class Removal:
    path: str  # inside the cache folder
    bytes: int
    reason: str


def prune(options: PruneOptions) -> list[Removal]:
    return _Pruning(options, *opened(options)).run()


@dataclass
class _Pruning:
    options: PruneOptions
    cache_dir: Path
    selection: Selection
    removed: list[Removal] = field(default_factory=list)

    def run(self) -> list[Removal]:
        if self.options.everything and self.selection == Selection():
            raise ArgumentError("--all deletes winners, so say whose with --op or --device")
        if any((self.cache_dir / name).is_dir() for name in ("winners", "trials", "binaries", "locks")):
            if not self.options.dry_run:
                require_writable(self.cache_dir)
            self._prune_workloads()
            self._prune_binaries()
            self._prune_leftovers()
        return self.removed

    def _remove(self, path: Path, reason: str) -> None:
        with suppress(FileNotFoundError):
            size = path.lstat().st_size
            if not self.options.dry_run:
                path.unlink()
            self.removed.append(Removal(str(path.relative_to(self.cache_dir)), size, reason))

    def _prune_workloads(self) -> None:
        if not (self.options.stale or self.options.everything):
            return
        notes = [unfinished.FOLDER] * self.options.everything
        for folder in ("trials", "winners", *notes):  # a log is judged by its winners
            for path in self.selection.files(self.cache_dir / folder, "*"):
                if re.fullmatch(_WORKLOAD_FILE, path.name) and self._verdict(path):
                    with nullcontext() if self.options.dry_run else workload_lock(self.cache_dir, path):
                        if reason := self._verdict(path):  # a tuner may have renewed it while we waited
                            self._remove(path, reason)

    def _verdict(self, path: Path) -> str | None:
        if self.options.everything:
            return "selected with --all"
        if path.parent.name not in registry.names():
            return None
        if path.suffix == ".jsonl":
            return "stale trials" if self._holds_only_stale_trials(path) else None
        stored = self._inspect(path)
        if path.suffix == ".rejected":
            shipped = Winners(self.cache_dir).shipped_for(path)
            # One that names a shipped winner is the only record that this winner is wrong here.
            return None if stored.status in ("later", "unknown") or shipped else "a rejected winner"
        return f"a {stored.status} winner" if stored.status == "damaged" or _is_outdated(stored) else None

    def _inspect(self, path: Path) -> Stored:
        return inspect(path, self._binaries, fault=self._faults.get(path))

    @cached_property
    def _binaries(self) -> Binaries:
        return Binaries(self.cache_dir)

    @cached_property
    def _faults(self) -> dict[Path, str]:
        return fatal_to_inspect(self.selection.files(self.cache_dir / "winners", "*"), self._binaries)

    def _holds_only_stale_trials(self, path: Path) -> bool:
        """A log does not say whose it is, so it goes only if its winners do, and if they account for all of it."""
        place = path.parts[-3], path.parent.name, path.stem
        stored = [self._inspect(each) for each in siblings(Winners(self.cache_dir).folder.joinpath(*place))]
        if not stored or not all(map(_is_outdated, stored)) or any(map(_is_later, path.read_bytes().splitlines())):
            return False
        winners = [each.winner for each in stored if each.winner]
        searched = {program for each in winners for program in str(each.search.get("programs", "")).split()}
        return all(
            (trial.program is None or trial.program[:SHORT] in searched) and self._is_outdated(trial, winners[0])
            for trial in TrialLog(self.cache_dir, *place).read()
        )

    def _is_outdated(self, trial: Trial, winner: Winner) -> bool:
        """False where that cannot be told: the template may fail only for now, or may hang or crash on this config."""
        op = registry.names()[winner.workload["op"]]
        try:
            request = Request.of(op, workload_of(winner, op), trial.config, device_of(winner))
            if trial.program is None or not op.accepts(trial.config, request.workload, request.device, True):
                return True
            if trial.program == UNTRACED:
                return False
            return not trial.code.startswith(code_of(self._binaries.programs.of(request).program, None))
        except ArgumentError:  # the op no longer takes the workload
            return True
        except AutotuneError:
            return False

    def _prune_binaries(self) -> None:
        store = Binaries(self.cache_dir)
        with nullcontext() if self.options.dry_run else store.folder_lock(shared=False):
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
        if (self.options.unused or self.options.everything) and any(lock is None for _, lock in self._locks()):
            warn_once("a process is tuning or building in this cache, so the binaries that no winner needs are kept")
        elif self.options.everything:
            spare = set(selected)
        elif self.options.unused:
            needed = needed_by(winners := stored_winners(self.cache_dir, Selection()), selected)
            known = {*registry.names(), *(each.path.parent.name for each in winners if each.recorded)}
            spare = {binary for binary in selected if binary not in needed and binary.op in known}
        for binary in selected:
            if binary.fault or binary in spare:
                yield (
                    binary,
                    binary.fault or ("selected with --all" if self.options.everything else "a kernel of no winner"),
                )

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
        if self.options.unused and self.selection == Selection():
            ours = compiling.folder_in(self.cache_dir).name
            for path in sorted(self.cache_dir.glob("native/*/*.so")):
                if re.fullmatch(LIBRARY_NAME, path.name) and path.parent.name != ours:
                    self._remove(path, "the native call path of another release, PyTorch or Python")
        for path, lock in self._locks():
            if lock:
                self._remove(path, "a lock that nobody holds")


def _is_outdated(stored: Stored) -> bool:
    """Surely of an imported op, and of no use to it. One that only needs checking again is worth keeping."""
    op = registry.names()[stored.path.parent.name]
    is_ours = stored.winner is not None and stored.winner.origin in (None, op.origin)
    return stored.status == "stale" and is_ours and not stored.kernels and not stored.template_fails


def _is_later(line: bytes) -> bool:
    try:
        parse_json(line)
    except ValueError as error:
        return isinstance(error, LaterFormatError)
    return False
