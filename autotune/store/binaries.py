"""Built kernels: a descriptor per binary key, pointing into a library that is named by its content."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ..backends.request import Descriptor
from ..workload import digest
from .files import Lock, parse_json, report_unusable, write_atomically, write_json


class Binaries:
    def __init__(self, cache_dir: Path) -> None:
        self.folder = cache_dir / "binaries"

    def find(self, key: str) -> tuple[Path, Descriptor] | None:
        """A library is verified before anyone loads it: loading a truncated one can kill the process."""
        path = self.folder / f"{key}.json"
        try:
            descriptor = parse_json(path.read_bytes())
            if descriptor.pop("checksum", None) != digest(descriptor) or descriptor["key"] != key:
                raise ValueError("it is not the descriptor of this kernel")
            path = self.folder / Path(descriptor["library"]).name
            if _library_name(path.read_bytes()) != path.name:
                raise ValueError("the library is truncated or has been replaced")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            report_unusable(path, error)
            return None
        return path, descriptor

    def add(self, library: Path, descriptors: Mapping[str, Descriptor]) -> None:
        content = library.read_bytes()
        name = _library_name(content)
        write_atomically(self.folder / name, content)
        for key, descriptor in descriptors.items():
            document = {"key": key, "library": name, **descriptor}
            write_json(self.folder / f"{key}.json", {**document, "checksum": digest(document)})

    def lock(self, key: str) -> Lock:
        return Lock(self.folder.parent / "locks" / f"{key}.lock")


def _library_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.so"
