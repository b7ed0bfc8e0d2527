"""Keeps other work off a device while it is being timed."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from ..device import Device
from ..errors import warn_once
from ..store.files import Lock


def device_lock(device: Device, shared: bool = False) -> Lock:
    """One for each card on the machine, whatever the user, the cache folder or TMPDIR."""
    return Lock(Path("/tmp", f"autotune-{device.uuid}.lock"), shared)


def _has_context(index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined, unused-ignore]


def foreign_processes(device: Device, workers: int) -> int:
    """Counted, not named: in a container the driver's process ids are not ours."""
    import pynvml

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
