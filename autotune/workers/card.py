"""Keeps other work off a device while it is being timed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..core.device import Device
from ..core.errors import warn_once
from ..store.files import Lock

_LOCK_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")  # a container may mount any of them read-only
_THREADS = Path("/proc/self/task")
_MOST_WAITING = 0.25  # of the time that the threads ran


def device_lock(device: Device, shared: bool = False) -> Lock:
    """One for each card on the machine, whatever the user, the cache folder or TMPDIR."""
    folders = [named] if (named := os.environ.get("AUTOTUNE_LOCK_DIR")) else list(_LOCK_FOLDERS)
    paths = [Path(folder, f"autotune-{device.uuid}.lock") for folder in folders]
    return Lock(next(filter(_can_open, paths), paths[0]), shared)


def _can_open(path: Path) -> bool:
    if os.path.lexists(path):
        return not path.is_symlink() and path.is_file() and os.access(path, os.R_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)


def _has_context(index: int) -> bool:
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return has_context(index) if has_context else torch.cuda.is_initialized()


def foreign_processes(device: Device, workers: int) -> int:
    """Counted, not named: in a container the driver's process ids are not ours. 0 where NVML cannot tell."""
    try:
        import pynvml
    except ImportError:
        return 0
    try:
        pynvml.nvmlInit()
        try:
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(device.uuid))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
    caller = any(each.pid == os.getpid() for each in running) or _has_context(device.index)
    return max(len(running) - workers - caller, 0)


def warn_if_busy(device: Device, workers: int) -> None:
    if device.kind == "cuda" and foreign_processes(device, workers):
        warn_once(f"another process is using {device.torch} ({device.model}); times taken meanwhile may be wrong")


@contextmanager
def watching_cores(device: Device, warn: Callable[[str], None]) -> Iterator[None]:
    """A parallel kernel waits for its slowest thread, so one that has no core turns microseconds into milliseconds."""
    if device.kind != "cpu":
        yield
        return
    before = _ran_and_waited()
    yield
    ran, waited = (now - then for now, then in zip(_ran_and_waited(), before, strict=True))
    if waited > _MOST_WAITING * ran > 0:
        warn(
            "threads waited for a core while they were timed, so the times may be far too long; stop other work or "
            "lower --threads, and repeat the run (`tune` needs --force)"
        )


def _ran_and_waited() -> tuple[int, int]:
    """In nanoseconds, over this process's threads. Zeros where Linux keeps no such count."""
    ran = waited = 0
    for path in _THREADS.glob("*/schedstat"):
        with suppress(OSError, ValueError):  # the thread has ended
            running, waiting, *_ = map(int, path.read_bytes().split())
            ran, waited = ran + running, waited + waiting
    return ran, waited
