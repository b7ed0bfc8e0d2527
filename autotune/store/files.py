"""Reading, writing and locking files that other processes share."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import stat
import struct
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core import home
from ..core.errors import ArgumentError, warn_once

FORMAT = 1


class LaterFormatError(ValueError):
    """A later release wrote the file, and may still need it."""


def require_writable(cache_dir: Path) -> None:
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir).close()
    except OSError as error:
        raise ArgumentError(f"cannot write to the cache folder {cache_dir}: {error.strerror}") from None
    if home.is_temporary(cache_dir):
        warn_once(f"there is no writable home, so results go to {cache_dir}; set AUTOTUNE_CACHE_DIR to keep them")


def _share(path: Path) -> None:
    """In a folder that a group or everyone may write to, they may use what we put there, whatever our umask.

    They could replace it anyway, unless the folder is sticky.
    """
    with suppress(OSError):  # the file system may have no modes
        around, own = path.parent.stat(), path.stat()
        if around.st_mode & stat.S_IWOTH:
            writers = stat.S_IRWXG | stat.S_IRWXO
        else:
            writers = stat.S_IRWXG if around.st_mode & stat.S_IWGRP and around.st_gid == own.st_gid else 0
        if writers and not around.st_mode & stat.S_ISVTX:
            path.chmod(own.st_mode | around.st_mode & writers & (0o777 if stat.S_ISDIR(own.st_mode) else 0o666))


def make_folder(folder: Path) -> None:
    """Inside a cache."""
    if not folder.is_dir():
        make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
            _share(folder)


def append_line(path: Path, line: bytes) -> None:
    """To a log inside a cache. It is one write, so it needs no lock."""
    make_folder(path.parent)
    with open(path, "a+b", buffering=0) as log:
        if not (size := log.seek(0, os.SEEK_END)):
            _share(path)
        is_torn = size and os.pread(log.fileno(), 1, size - 1) != b"\n"
        log.write((b"\n" if is_torn else b"") + line + b"\n")


def write_atomically(path: Path, content: bytes, in_cache: bool = True) -> None:
    """A reader sees the old file or the new one, never a part."""
    if in_cache:
        make_folder(path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(content)
        if in_cache:
            _share(temporary)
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


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _release_in_fork() -> None:
    """A fork's copy of a descriptor would keep the lock held after we have let it go."""
    for lock in list(_locks):
        lock.release()


os.register_at_fork(after_in_child=_release_in_fork)


class Lock:
    """A lock that ends with its process, however that ends. Any user may take it, and its holder may delete it.

    Where none can be had, `acquire` succeeds without it: files are replaced atomically, so work is repeated at worst.
    `filelock` opens its file for writing, which fails on another user's file in a shared folder.
    """

    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path, self.shared = path, shared
        self._descriptor: int | None = None
        _locks.add(self)

    def acquire(self, wait: bool = True) -> bool:
        """False only if another holds it, and we do not wait."""
        try:
            while not self._take(wait):
                self.release()  # its last holder deleted the file, so this lock would exclude nobody
        except BaseException as error:
            self.release()
            if not isinstance(error, OSError):
                raise
            return not isinstance(error, BlockingIOError)
        return True

    def _take(self, wait: bool) -> bool:
        self._descriptor = descriptor = self._open()
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if self.shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:  # some file systems have only record locks. This kind, too, belongs to the open file.
            whole_file = struct.pack("hhqqi", fcntl.F_RDLCK if self.shared else fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, whole_file)
        try:
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        except FileNotFoundError:
            return False

    def _open(self) -> int:
        """A lock holds no data, so whatever the umask, all who can reach it may open it."""
        folder = self.path.parent
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir()
            with suppress(OSError):
                shutil.copymode(folder.parent, folder)
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)  # NFS locks need to write
        except PermissionError:
            return os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW)
        with suppress(OSError):  # it is another user's, or the file system has no modes
            if not os.fstat(descriptor).st_size:
                os.fchmod(descriptor, 0o666)
        return descriptor

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def __enter__(self) -> Lock:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
