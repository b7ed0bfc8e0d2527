"""Tells which program a request traces to.

A template is traced, since it may read anything. A built-in one reads only the installed files and its inputs, so
what it traced to is written down under those, and a later process needs no TileLang.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..backends import headers
from ..backends.request import Request
from ..core.versions import version_of
from ..core.workload import digest
from ..definition.families import BUILT_IN
from .files import parse_json, write_json

_FRAMEWORK = Path(__file__).parents[1]
_TRACING = ("backends/elaborate.py", "backends/structure.py", "definition/template.py", "core/workload.py")


def _files() -> list[Path]:
    kernels = Path(importlib.util.find_spec(BUILT_IN).origin).parent  # type: ignore[union-attr, arg-type]
    # These two are installed inside the package, and lie beside it in a checkout.
    code = [each for each in kernels.iterdir() if each.name not in ("cache", "search_spaces")]
    found = (path for each in code for path in ([each] if each.suffix == ".py" else each.glob("**/*.py")))
    return [*(_FRAMEWORK / name for name in _TRACING), *sorted(found)]


def _stamps() -> dict[Path, int]:
    return {path: path.stat().st_ctime_ns for path in _files()}


_AT_IMPORT = _stamps()


@cache
def installed_sources() -> str | None:
    """A hash of the files that built-in kernels are traced from. None if one was edited after its import."""
    with suppress(OSError):
        contents = [headers.content_of(str(path)) for path in _AT_IMPORT]
        if _stamps() == _AT_IMPORT:
            return digest([contents, version_of("tilelang")])
    return None


class Identity(NamedTuple):
    program: str
    include_folders: list[str]


class Programs:
    """Each request is traced once in the life of this object."""

    def __init__(self, cache_dir: Path) -> None:
        self.folder = cache_dir / "programs"
        self._known: dict[Hashable, Identity] = {}

    def of(self, request: Request) -> Identity:
        """Raises whatever the template does."""
        if (name := request.name) not in self._known:
            self._known[name] = self._recalled(request) or self._traced(request)
        return self._known[name]

    def may_be_stored(self, request: Request) -> bool:
        """False for a built-in kernel that nobody has traced in this cache, so that asking need not import TileLang."""
        return request.name in self._known or (path := self.path(request)) is None or path.exists()

    def assume(self, request: Request, program: str) -> None:
        self._known[request.name] = Identity(program, [])

    def path(self, request: Request) -> Path | None:
        """Where a built-in kernel's program is written down."""
        template, op = request.template, request.op
        if not template.is_built_in or headers.split_flags(template.compile_flags)[0]:
            return None
        if (sources := installed_sources()) is None:
            return None
        facts, params = template.kernel_inputs(request.workload, request.device, request.knobs)
        inputs = {**facts, **params, "device": {**request.device.to_json(), "model": None}}
        is_fixed = not (request.workload.dynamic or template.generic)
        slots = [op.names, list(request.outputs), request.outputs if is_fixed else None]
        options = [template.kernel, template.pass_configs, template.arguments, template.scratch, template.zeroed]
        return self.folder / sources / f"{digest([inputs, slots, options, *template.compile_flags])}.json"

    def _recalled(self, request: Request) -> Identity | None:
        if path := self.path(request):
            with suppress(OSError, ValueError, KeyError):  # it is traced again
                noted = parse_json(path.read_bytes())
                if noted["checksum"] == digest([path.stem, noted["program"]]):
                    return Identity(noted["program"], [])
        return None

    def _traced(self, request: Request) -> Identity:
        program = request.program
        self.note(request, program.key)
        return Identity(program.key, program.include_folders)

    def note(self, request: Request, program: str) -> None:
        with suppress(OSError):  # it only saves time
            # A kernel's module is imported late, and may have been edited since the sources were hashed.
            if (path := self.path(request)) and _stamps() == _AT_IMPORT:
                write_json(path, {"program": program, "checksum": digest([path.stem, program])})


class UntracedError(Exception):
    """Only a trace could tell this request's program."""

    def __init__(self, request: Request) -> None:
        self.request = request


class UntracedPrograms(Programs):
    """What `programs` knows, for a thread that has no time to trace.

    Only a trace finds the binary of a user's template. So that one is traced after all, if the cache has binaries.
    """

    def __init__(self, programs: Programs, binaries: Path) -> None:
        self.folder, self._known, self._binaries = programs.folder, programs._known, binaries

    def may_be_stored(self, request: Request) -> bool:
        return request.name in self._known or self._recalled(request) is not None or self._must_trace(request)

    def _must_trace(self, request: Request) -> bool:
        return self.path(request) is None and os.path.isdir(self._binaries)

    def _traced(self, request: Request) -> Identity:
        if not self._must_trace(request):
            raise UntracedError(request)
        return super()._traced(request)
