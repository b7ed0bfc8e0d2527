"""The most that a device can do, as measured on it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..core.device import Device
from . import timer as timing

_STREAM_BYTES = 256 << 20  # with its copy, more than the caches that one process gets
_MATRIX_SIZE = 1024


@dataclass(frozen=True)
class Ceilings:
    """The rates of streaming through memory and of a matrix product: in bfloat16 on a card, in float32 on a CPU."""

    gbps: float
    tflops: float

    def floor_us(self, size: float, flops: float) -> float:
        return max(size / (self.gbps * 1e3), flops / (self.tflops * 1e6))


def measure_ceilings(device: Device) -> Ceilings:
    """In a worker that holds the device."""
    if device.kind == "cuda":
        bytes_per_us, flops_per_us = timing.bytes_per_us(), timing.flops_per_us()
    else:
        source, matrix = torch.ones(_STREAM_BYTES // 4), torch.randn(_MATRIX_SIZE, _MATRIX_SIZE)
        target = torch.empty_like(source)
        bytes_per_us = source.nbytes / min(_best_us(lambda: target.copy_(source)) / 2, _best_us(source.sum))
        flops_per_us = 2 * _MATRIX_SIZE**3 / _best_us(lambda: matrix @ matrix)
    return Ceilings(round(bytes_per_us / 1e3, 2), round(flops_per_us / 1e6, 5))


def _best_us(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - start))
    return min(times)
