"""Loads a request's kernel from the store, building it first if it is not there."""

from __future__ import annotations

import atexit
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..backends import BACKENDS
from ..backends.program import Descriptor
from ..backends.request import Request
from ..core.errors import BuildError, MachineError, warn_once
from ..store.binaries import Binaries, Binary
from ..store.files import Lock, report_unusable

_REFUSAL = re.compile(r"CUDA_ERROR_(INVALID_(IMAGE|PTX|SOURCE)|NO_BINARY_FOR_GPU|UNSUPPORTED_PTX|JIT_COMP|NOT_FOUND)")

_building = threading.RLock()  # a template may call an op
_unwritable: set[Path] = set()


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    binary: Binary

    @property
    def descriptor(self) -> Descriptor:
        return self.binary.descriptor


def is_refusal(message: str) -> bool:
    """The driver reads a binary only at its first launch, and refuses one that is damaged or too new for it."""
    return _REFUSAL.search(message) is not None


def load(binary: Binary, kind: str) -> Kernel:
    try:
        return Kernel(BACKENDS[kind].load(binary.library, binary.descriptor), binary)
    except (OSError, RuntimeError, AttributeError) as error:  # built against other system libraries, say
        raise MachineError(f"its binary cannot be loaded: {error}") from None


def find(request: Request, binaries: Binaries) -> Kernel | None:
    """The kernel, if it has been built."""
    for store in (binaries, _spare(binaries)) if binaries.cache_dir in _unwritable else (binaries,):
        if binary := store.find(request):
            try:
                return load(binary, request.device.kind)
            except MachineError as error:
                report_unusable(binary.library, error)
    return None


def obtain(request: Request, binaries: Binaries) -> Kernel:
    """Of several processes one builds, and for a built-in kernel only that one imports TileLang."""
    if binaries.programs.may_be_stored(request) and (kernel := find(request, binaries)):
        return kernel
    with _building, saving_work(build_lock(request, binaries)):
        return find(request, binaries) or load(_build(request, binaries), request.device.kind)


def build_lock(request: Request, binaries: Binaries) -> Lock:
    noted = binaries.programs.path(request)
    return binaries.lock(noted.stem if noted else binaries.key(request))


@contextmanager
def saving_work(lock: Lock) -> Iterator[None]:
    """Holds a lock that nothing depends on, if the cache can be written."""
    try:
        with suppress(OSError):
            lock.acquire()
        yield
    finally:
        lock.release()


def _build(request: Request, binaries: Binaries) -> Binary:
    from ..backends.building import Failed, build

    for result in build([request.program]):
        if isinstance(result, Failed):
            raise result.error
        try:
            return binaries.add(result.library, result.descriptors.values())[0]
        except OSError as error:
            _give_up_on(binaries, error)
        try:
            return _spare(binaries).add(result.library, result.descriptors.values())[0]
        except OSError as error:
            raise MachineError(f"there is no room for a kernel: {error}") from None
    raise BuildError(f"building {request.config} gave no result")


def writable(binaries: Binaries) -> Binaries:
    """Where a worker can put what it builds."""
    try:
        binaries.cache_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=binaries.folder if binaries.folder.is_dir() else binaries.cache_dir).close()
    except OSError as error:
        _give_up_on(binaries, error)
        return _spare(binaries)
    return binaries


def _give_up_on(binaries: Binaries, error: OSError) -> None:
    _unwritable.add(binaries.cache_dir)
    warn_once(f"cannot write to {binaries.cache_dir} ({error.strerror}), so each process builds its own kernels")


def _spare(binaries: Binaries) -> Binaries:
    """Where the kernels of a read-only or full cache go."""
    spare = Binaries(_spare_folder())
    spare.programs = binaries.programs
    return spare


@cache
def _spare_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="autotune-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
