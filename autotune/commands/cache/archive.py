"""A cache's files as one `.tar.gz`. An archive comes from elsewhere, so nothing in it is trusted."""

from __future__ import annotations

import gzip
import io
import os
import re
import shutil
import tarfile
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...core.errors import ArgumentError
from .binary_files import DESCRIPTOR_NAME, LIBRARY_NAME

_MIB = 1 << 20
_WORKLOAD = r"[a-z0-9-]{1,200}/[A-Za-z_][A-Za-z0-9_]{0,200}/[0-9a-f]{24}"
_LARGEST = {
    rf"winners/{_WORKLOAD}(\.\d{{1,6}})?\.json": _MIB,
    r"programs/[0-9a-f]{24}/[0-9a-f]{24}\.json": _MIB,
    rf"trials/{_WORKLOAD}\.jsonl": 64 * _MIB,
    rf"binaries/{DESCRIPTOR_NAME}": _MIB,
    rf"binaries/{LIBRARY_NAME}": 256 * _MIB,
}
_LARGEST_OTHER, _LARGEST_TOTAL, _MOST_MEMBERS = _MIB, 4096 * _MIB, 200_000


class _Decompressed(gzip.GzipFile):
    """`tarfile` reads an extended header whole, at whatever size the archive claims for it."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 4 * _MIB:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def pack(cache_dir: Path, files: Iterable[Path], archive: Path) -> None:
    """An earlier archive of that name is replaced only by a whole one, and no other file is."""
    if archive.exists() and not (archive.is_file() and (archive.stat().st_size == 0 or _is_export(archive))):
        raise ArgumentError(f"{archive} exists and is not an exported cache; name another file")
    temporary = archive.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(temporary, "w:gz", compresslevel=6) as tar:
            for path in files:
                with suppress(FileNotFoundError):  # pruned meanwhile
                    content = path.read_bytes()  # at once: a log may grow while we work
                    member = tarfile.TarInfo(path.relative_to(cache_dir).as_posix())
                    member.size, member.mtime = len(content), int(path.stat().st_mtime)
                    tar.addfile(member, io.BytesIO(content))
        os.replace(temporary, archive)
    except OSError as error:
        raise ArgumentError(f"cannot write {archive}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _is_export(archive: Path) -> bool:
    try:
        with _Decompressed(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            return all(_limit(member.name) for member in tar)
    except (OSError, EOFError, tarfile.TarError, zlib.error):
        return False


def unpack(archive: Path, folder: Path, binaries: bool) -> int:
    """Check every member, and only then copy ours to an empty folder. Gives the number of kernels in the archive."""
    try:
        with _Decompressed(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            members = _checked(tar)
            for _ in range(16):  # past the padding to the checksum, which gzip tests only at the end
                stream.read(_MIB)
            for name, member in members.items():
                if binaries or not name.startswith(("binaries/", "programs/")):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / name).open("wb") as copy:
                        shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), copy)
    except (gzip.BadGzipFile, EOFError, tarfile.TarError, zlib.error, RecursionError) as error:
        raise ArgumentError(f"{archive} is not a whole archive from `autotune cache export`: {error}") from None
    except OSError as error:
        raise ArgumentError(f"cannot import {archive}: {error.strerror}") from None
    except ValueError as error:
        raise ArgumentError(f"refusing {archive}, and importing nothing: {error}") from None
    return sum(name.startswith("binaries/") and name.endswith(".json") for name in members)


def _checked(tar: tarfile.TarFile) -> dict[str, tarfile.TarInfo]:
    """Our members, by name. Harmless others are passed over, so a cache folder that `tar` packed will do."""
    ours = {}
    for count, member in enumerate(tar):
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts or "\\" in member.name:
            raise ValueError(f"the path {member.name!r} leaves the cache folder")
        if not (member.isdir() or member.isreg()) or member.issparse():
            raise ValueError(f"{member.name!r} is {'a link' if member.issym() or member.islnk() else 'no plain file'}")
        limit = _limit(str(path))
        if not 0 <= member.size <= (limit or _LARGEST_OTHER):
            raise ValueError(f"{member.name!r} is too large: {member.size:,} bytes, of {limit or _LARGEST_OTHER:,}")
        if member.offset_data + member.size > _LARGEST_TOTAL or count >= _MOST_MEMBERS:
            raise ValueError(f"it holds more than {_LARGEST_TOTAL >> 30} GiB or {_MOST_MEMBERS:,} files")
        if limit and member.isreg():
            ours[str(path)] = member
    if not ours:
        raise ValueError("it holds no winners, trials or binaries")
    return ours


def _limit(name: str) -> int | None:
    """None if the name is none of ours."""
    return next((size for pattern, size in _LARGEST.items() if re.fullmatch(pattern, name)), None)
