"""Puts a recording's manifest in place, beside other ranks that do the same."""

from __future__ import annotations

import hashlib
import itertools
import multiprocessing
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import ArgumentError
from ...runtime.settings import as_folder
from ...store.files import Lock, write_atomically
from .document import HEADER, Document


@dataclass(frozen=True)
class Output:
    path: Path
    header: str  # the same for the ranks of one job
    found: str  # a hash of what the file held at the start

    @classmethod
    def checked(cls, name: str | os.PathLike[str]) -> Output:
        """A mistake is reported now, and not after the training."""
        path = as_folder(name)
        if path.exists() and not path.is_file():
            raise ArgumentError(f"cannot write the manifest to {name}: it is not a file")
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise ArgumentError(f"cannot write the manifest to {name}: {folder} is not a folder that you can write to")
        try:
            content = _read(path)
        except OSError as error:
            raise ArgumentError(f"cannot read {name}: {error.strerror}") from None
        if content and path.suffix not in (".yaml", ".yml") and not content.startswith(HEADER):
            raise ArgumentError(f"{name} exists and is not a manifest; name another file for the recording")
        return cls(path, _header(), _hash(content))

    def write(self, document: Document) -> Path | None:
        """Gives the name under which an earlier file is kept, if there was one."""
        lock = Lock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            earlier, kept = _read(self.path), None
            if earlier and not self._absorbed(earlier, document) and earlier != document.text(self.header):
                names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
                kept = next(name for name in names if not os.path.lexists(name))
                write_atomically(kept, self.path.read_bytes(), in_cache=False)
            write_atomically(self.path, document.text(self.header).encode(), in_cache=False)
            return kept
        finally:
            with suppress(OSError):
                lock.path.unlink()
            lock.release()

    def _absorbed(self, earlier: str, document: Document) -> bool:
        """A recording from this job, or one written while this one ran, is another rank's."""
        same_job = self.header != HEADER and earlier.startswith(self.header)
        if not same_job and not (earlier.startswith(HEADER) and _hash(earlier) != self.found):
            return False
        try:
            document.absorb(earlier)
        except ValueError:
            return False
        return True


def _header() -> str:
    """One rank may leave its `with` block before another has entered, so ranks name their launcher in the file."""
    if "RANK" not in os.environ and multiprocessing.parent_process() is None:
        return HEADER
    return f"{HEADER} Job {_hash(f'{socket.gethostname()} {os.getppid()}')[:8]}."


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
