"""Built kernels: a descriptor for each, pointing into a library that is named by its content."""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..backends import BACKENDS, callbacks, compilers, headers
from ..backends.program import Descriptor, Program
from ..backends.request import Request
from ..core.errors import CompilerMissingError
from ..core.versions import build_versions
from ..core.workload import digest
from .files import Lock, parse_json, report_unusable, write_atomically, write_json
from .programs import Programs

_BUILDS = 4  # of one program that are kept, with other headers or compilers


@dataclass(frozen=True)
class Binary:
    path: Path  # of its descriptor
    descriptor: Descriptor

    @property
    def library(self) -> Path:
        return self.path.with_name(Path(self.descriptor["library"]).name)

    @property
    def program(self) -> str:
        return self.descriptor["program"]

    @property
    def built_with(self) -> str:
        """A hash of the compiler, of the kernel's own headers, and of what callbacks made of it."""
        return self.descriptor["built_with"]

    @property
    def source(self) -> str:
        """The code that TileLang generated."""
        return _unpacked(self.descriptor["source"])


class Binaries:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir, self.folder, self.programs = cache_dir, cache_dir / "binaries", Programs(cache_dir)

    def key(self, request: Request) -> str:
        return request.binary_key(self.programs.of(request).program)

    def find(self, request: Request) -> Binary | None:
        """The one that a build would give now, as far as this machine can tell.

        Its library is verified before anyone loads it: loading a truncated one can kill the process.
        """
        folders = self.programs.of(request).include_folders
        return self._find(self.key(request), request.device.kind, folders, lambda: request.program)

    def find_for(self, program: Program) -> Binary | None:
        return self._find(program.binary_key, program.device.kind, program.include_folders, lambda: program)

    def _find(self, key: str, kind: str, folders: list[str], get_program: Callable[[], Program]) -> Binary | None:
        marks = None
        for binary in self.builds(key):
            marks = callbacks.identity(kind, get_program) if marks is None else marks
            if binary.descriptor["callbacks"] == marks and _is_up_to_date(binary, kind, folders):
                if is_intact(binary.library):
                    return binary
                if binary.library.exists():
                    report_unusable(binary.library, "the library is truncated or has been replaced")
        return None

    def builds(self, key: str) -> list[Binary]:
        """The latest first."""
        found = []
        for path in self._paths(key):
            try:
                found.append((path.stat().st_mtime_ns, Binary(path, read_descriptor(path))))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError) as error:
                report_unusable(path, error)
        return [binary for _, binary in sorted(found, key=lambda pair: -pair[0])]

    def _paths(self, key: str) -> Iterator[Path]:
        return (self.folder / (f"{key}.{number}.json" if number else f"{key}.json") for number in range(_BUILDS))

    def add(self, library: Path, descriptors: Iterable[Descriptor]) -> list[Binary]:
        content, added = library.read_bytes(), []
        with self.folder_lock(shared=True):
            write_atomically(self.folder / library_name(content), content)
            for descriptor in descriptors:
                packed = {
                    "source": _packed(descriptor["source"]),
                    "toolchain": _packed(json.dumps(descriptor["toolchain"])),
                }
                added.append(
                    self._write(
                        {"library": library_name(content), "versions": build_versions(), **descriptor, **packed}
                    )
                )
        return added

    def copy_in(self, binary: Binary) -> None:
        """From another cache."""
        with self.folder_lock(shared=True):
            if not is_intact(self.folder / binary.library.name):
                write_atomically(self.folder / binary.library.name, binary.library.read_bytes())
            self._write(binary.descriptor)

    def _write(self, descriptor: Descriptor) -> Binary:
        """In place of an equal build, or else in a free place, or else in that of the oldest."""
        builds = self.builds(descriptor["key"])
        taken = [each.path for each in reversed(builds)]
        equal = [each.path for each in builds if each.built_with == descriptor["built_with"]]
        path = [*equal, *(path for path in self._paths(descriptor["key"]) if path not in taken), *taken][0]
        write_json(path, {**descriptor, "checksum": digest(descriptor)})
        return Binary(path, descriptor)

    def discard(self, binary: Binary) -> None:
        with suppress(OSError):
            binary.path.unlink()

    def lock(self, key: str) -> Lock:
        return Lock(self.cache_dir / "locks" / f"{key}.lock")

    def folder_lock(self, shared: bool) -> Lock:
        """Writers share it and pruning takes it alone, since a library is an orphan until its descriptors exist."""
        return Lock(self.cache_dir / "locks" / "binaries.lock", shared)


def _is_up_to_date(binary: Binary, kind: str, folders: list[str]) -> bool:
    """Where a header or the compiler is absent, nothing newer could be built: the binary has been deployed."""
    has_changed, is_absent = headers.compare(binary.descriptor["headers"], folders)
    if folders and not has_changed:
        toolchain = json.loads(_unpacked(binary.descriptor["toolchain"]))
        has_changed = not set(headers.hiding(toolchain, folders)) <= set(binary.descriptor["hiding"])
    if has_changed or is_absent:
        return not has_changed
    try:
        compiler = compilers.identity(BACKENDS[kind].require_compiler())
    except CompilerMissingError:
        return True
    return compiler is None or (
        compiler == binary.descriptor["compiler"] and not _has_changed(binary.descriptor["toolchain"])
    )


@cache
def _has_changed(toolchain: str) -> bool:
    return headers.compare(json.loads(_unpacked(toolchain)))[0]


def _packed(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _unpacked(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode()


def read_descriptor(path: Path) -> Descriptor:
    descriptor = parse_json(path.read_bytes())
    if descriptor.pop("checksum", None) != digest(descriptor) or descriptor.get("key") != path.name.partition(".")[0]:
        raise ValueError("it is not the descriptor of this kernel")
    return descriptor


def is_intact(library: Path) -> bool:
    try:
        return library_name(library.read_bytes()) == library.name
    except OSError:
        return False


def library_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.so"
