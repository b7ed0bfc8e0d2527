"""Loads a request's kernel from the store, building it first if it is not there."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..backends.request import Descriptor, Request
from ..errors import BuildError, warn_once
from ..store.binaries import Binaries
from ..store.files import report_unusable


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    descriptor: Descriptor


_loaded: dict[tuple[Path, str], Kernel] = {}
_building = threading.Lock()


def find(request: Request, cache_dir: Path) -> Kernel | None:
    """The kernel, if it has been built."""
    if (kernel := _loaded.get((cache_dir, request.key))) is None and (found := Binaries(cache_dir).find(request.key)):
        try:
            kernel = _load(request, cache_dir, *found)
        except (OSError, RuntimeError, AttributeError) as error:  # built against other system libraries, say
            report_unusable(found[0], error)
    return kernel


def obtain(request: Request, cache_dir: Path) -> Kernel:
    if kernel := find(request, cache_dir):
        return kernel
    BACKENDS[request.device.kind].require_compiler()
    lock = Binaries(cache_dir).lock(request.key)
    with _building:
        try:
            with suppress(OSError):  # the lock only saves work: of several processes, one builds
                lock.acquire()
            return find(request, cache_dir) or _build(request, cache_dir)
        finally:
            lock.release()


def _build(request: Request, cache_dir: Path) -> Kernel:
    from ..backends.building import Failed, build

    for result in build([request]):
        if isinstance(result, Failed):
            raise result.error
        descriptor = result.descriptors[request]
        try:
            Binaries(cache_dir).add(result.library, {request.key: descriptor})
        except OSError as error:
            warn_once(f"cannot write to {cache_dir} ({error.strerror}), so each process builds its own kernels")
        return _load(request, cache_dir, result.library, descriptor)
    raise BuildError(f"building {request.config} gave no result")


def _load(request: Request, cache_dir: Path, library: Path, descriptor: Descriptor) -> Kernel:
    kernel = Kernel(BACKENDS[request.device.kind].load(library, descriptor), descriptor)
    _loaded[cache_dir, request.key] = kernel
    return kernel
