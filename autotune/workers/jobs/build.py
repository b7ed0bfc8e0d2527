"""The jobs that turn templates into programs, and programs into binaries."""

from __future__ import annotations

import ctypes
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...backends.program import Program
from ...backends.request import Request
from ...backends.resources import LaunchError
from ...core import timeline
from ...core.device import Device
from ...core.space import Config
from ...core.workload import TensorSpec, Workload
from ...definition import registry
from ...store.binaries import Binaries
from ...store.files import Lock
from ...store.trials import PASSING_FAULTS
from ..card import device_lock
from ..events import Built, Failed, Traced, Unreadable
from ..reporter import Reporter, classify

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class BuiltInRequest:
    """A request whose op the builder has too."""

    workload: Workload
    config: Config
    device: Device
    outputs: Mapping[str, TensorSpec | None]  # to infer them again, each builder might import much of PyTorch

    def request(self) -> Request:
        return Request(registry.built_in()[self.workload.op], self.workload, self.config, self.device, self.outputs)


Kernel = bytes | BuiltInRequest | Request
"""A pickled program; a built-in kernel by name; or, in a copy of the caller, any request."""


def trace(report: Reporter, requests: Sequence[Request], timeout: float) -> None:
    """In a copy of the caller. It passes over a template that raises, which the caller can safely run itself."""
    with _sparing(report, requests[0].device):
        for index, request in enumerate(requests):
            report.step([index], timeout)
            with suppress(Exception), timeline.span("trace", config=request.config):
                report.send(Traced(index, request.program.key, pickle.dumps(request.program)))


def try_calls(report: Reporter, calls: Sequence[Callable[[], object]], timeout: float) -> None:
    """In a copy of the caller, which only wants to know whether one of them hangs or crashes."""
    for index, call in enumerate(calls):
        report.step([index], timeout)
        with suppress(Exception):
            call()


def build(
    report: Reporter, kernels: Sequence[Kernel], device: Device, cache_dir: Path, timeout: float, queue: str
) -> None:
    """Sends `Built`, `Failed` or `Unreadable` for each. All are for the architecture of `device`.

    It passes over a program that another builder of its `queue` is building.
    """
    from ...backends import building

    _keep_freed_memory()
    binaries, missing = Binaries(cache_dir), {}
    with _sparing(report, device), ExitStack() as claims:
        claim = cache(lambda key: claims.enter_context(_claiming(f"{queue}-{key}")))
        for index, program in _programs(report, kernels, binaries, timeout):
            try:
                is_ours = claim(program.binary_key)  # first, or its builder could finish just after the look
                if binary := binaries.find_for(program):
                    report.send(Built(index, binary))
                elif is_ours:
                    missing[program] = index
            except Exception as error:  # from a callback that rewrites its code
                report.send(failure(index, error))
        for result in building.build(
            [*missing], lambda suspects: report.step([missing[each] for each in suspects], timeout)
        ):
            if isinstance(result, building.Failed):
                report.send(failure(missing[result.program], result.error))
            else:
                added = binaries.add(result.library, result.descriptors.values())
                for program, binary in zip(result.descriptors, added, strict=True):
                    report.send(Built(missing[program], binary))


@contextmanager
def _claiming(name: str) -> Iterator[bool]:
    lock = Lock(Path(tempfile.gettempdir(), f"autotune-{name}.lock"))
    if not lock.acquire(wait=False):
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):
            lock.path.unlink()
        lock.release()


def _programs(
    report: Reporter, kernels: Sequence[Kernel], binaries: Binaries, timeout: float
) -> Iterator[tuple[int, Program]]:
    """Built-in templates are traced here, in parallel, so that the caller need not import TileLang."""
    for index, kernel in enumerate(kernels):
        report.step([index], timeout)
        if isinstance(kernel, bytes):
            try:
                yield index, pickle.loads(kernel)
            except Exception:
                report.send(Unreadable(index))
            continue
        request = kernel.request() if isinstance(kernel, BuiltInRequest) else kernel
        try:
            with timeline.span("trace", config=request.config):
                report.send(Traced(index, binaries.programs.of(request).program))
            if binary := binaries.find(request):
                report.send(Built(index, binary))
            else:
                yield index, request.program
        except Exception as error:
            report.send(failure(index, error))


def failure(index: int, error: Exception) -> Failed:
    status, message = classify(error)
    features = error.__cause__.features if isinstance(error.__cause__, LaunchError) else {}
    return Failed(index, status if status in PASSING_FAULTS else "build", message, features)


def _keep_freed_memory() -> None:
    """Lowering starts a solver many times over. If glibc gives its memory back each time, page faults add up."""
    for setting, size in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 256 << 20)):
        ctypes.CDLL(None).mallopt(setting, size)


def _sparing(report: Reporter, device: Device) -> AbstractContextManager[object]:
    """A compiler would disturb any tuner that is timing this CPU. The wait for that has no limit."""
    report.step([], None)
    return device_lock(device, shared=True) if device.kind == "cpu" else nullcontext()
