"""Reading, writing and locking files that other processes share."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ArgumentError, warn_once

FORMAT = 1


class LaterFormatError(ValueError):
    """A later release wrote the file, and may still need it."""


def require_writable(cache_dir: Path) -> None:
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir).close()
    except OSError as error:
        raise ArgumentError(f"cannot write to the cache folder {cache_dir}: {error.strerror}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps({"format": FORMAT, **document}, indent=2) + "\n").encode())


def parse_json(content: bytes) -> dict[str, Any]:
    """Raises ValueError unless `content` is one of our documents, in a format that we read."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("it is not whole JSON") from None
    return checked(document)


def checked(document: Any) -> dict[str, Any]:
    """A parsed document, less its format."""
    version = document.get("format") if isinstance(document, dict) else None
    if version != FORMAT:
        kind = LaterFormatError if isinstance(version, int | float) and version > FORMAT else ValueError
        raise kind("autotune did not write it" if version is None else f"its format is {version}, not {FORMAT}")
    return {name: value for name, value in document.items() if name != "format"}


def report_unusable(path: Path, cause: object) -> None:
    warn_once(f"ignoring {path}: {cause}")


class Lock:
    """A lock that ends with its process, however that ends. Any user may take it, and its holder may delete it.

    `filelock` opens its file for writing, which fails on another user's file in a shared folder.
    """

    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path, self.shared = path, shared
        self._descriptor: int | None = None

    def acquire(self, wait: bool = True) -> bool:
        while self._take(wait):
            with suppress(FileNotFoundError):
                if self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                    return True
            self.release()  # its last holder deleted the file, so this lock would exclude nobody
        return False

    def _take(self, wait: bool) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks need write access
        except PermissionError:
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if self.shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def __enter__(self) -> Lock:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
