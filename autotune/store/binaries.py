"""Built kernels: a descriptor per binary key, pointing into a library that is named by its content."""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..backends.request import Descriptor
from ..versions import version_of
from ..workload import digest
from .files import Lock, parse_json, report_unusable, write_atomically, write_json


class Binaries:
    def __init__(self, cache_dir: Path) -> None:
        self.folder = cache_dir / "binaries"

    def find(self, key: str) -> tuple[Path, Descriptor] | None:
        """A library is verified before anyone loads it: loading a truncated one can kill the process."""
        path = self.folder / f"{key}.json"
        try:
            descriptor = read_descriptor(path)
            path = self.folder / Path(descriptor["library"]).name
            if _library_name(path.read_bytes()) != path.name:
                raise ValueError("the library is truncated or has been replaced")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            report_unusable(path, error)
            return None
        return path, descriptor

    def source(self, key: str) -> str | None:
        """The code that TileLang generated for a kernel that is built."""
        try:
            packed = read_descriptor(self.folder / f"{key}.json")["source"]
            return zlib.decompress(base64.b64decode(packed)).decode() or None
        except (OSError, ValueError, KeyError, zlib.error):
            return None

    def add(self, library: Path, descriptors: Mapping[str, Descriptor]) -> None:
        content = library.read_bytes()
        name = _library_name(content)
        with self.folder_lock(shared=True):
            write_atomically(self.folder / name, content)
            for key, descriptor in descriptors.items():
                document = {"key": key, "library": name, "versions": build_versions(), **descriptor}
                document["source"] = base64.b64encode(zlib.compress(descriptor.get("source", "").encode())).decode()
                write_json(self.folder / f"{key}.json", {**document, "checksum": digest(document)})

    def copy_in(self, library: Path, descriptor: Path) -> None:
        """From another cache."""
        with self.folder_lock(shared=True):
            if not is_intact(self.folder / library.name):
                write_atomically(self.folder / library.name, library.read_bytes())
            write_atomically(self.folder / descriptor.name, descriptor.read_bytes())

    def lock(self, key: str) -> Lock:
        return Lock(self.folder.parent / "locks" / f"{key}.lock")

    @contextmanager
    def folder_lock(self, shared: bool) -> Iterator[None]:
        """Writers share it and pruning takes it alone, since a library is an orphan until its descriptors exist."""
        lock = Lock(self.folder.parent / "locks" / "binaries.lock", shared)
        try:
            with suppress(OSError):  # some file systems have no locks
                lock.acquire()
            yield
        finally:
            lock.release()


def read_descriptor(path: Path) -> Descriptor:
    descriptor = parse_json(path.read_bytes())
    if descriptor.pop("checksum", None) != digest(descriptor) or descriptor.get("key") != path.stem:
        raise ValueError("it is not the descriptor of this kernel")
    return descriptor


def is_intact(library: Path) -> bool:
    return library.is_file() and _library_name(library.read_bytes()) == library.name


def op_of(descriptor: Descriptor) -> str:
    """A kernel's symbol starts with its op's name and its key."""
    return str(descriptor["symbol"]).partition(f"_{descriptor['key'][:12]}")[0]


def build_versions() -> list[str]:
    return [version_of("tilelang"), version_of("apache-tvm-ffi")]


def _library_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.so"
