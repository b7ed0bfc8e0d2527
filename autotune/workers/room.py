"""How much of a card's memory a check may take while the user's program runs on that card."""

from __future__ import annotations

import time
from functools import cache

import torch

from ..core.device import Device
from .task import Task

STEADY_SECONDS = 2.0
_CONTEXT_BYTES = 1 << 30  # a runner's, with the libraries that a reference loads
_COPIES = 10  # of a workload's tensors, which a check needs at least


class Room:
    """Make it on the caller's thread. Its methods call no CUDA function, which could spoil another thread's capture."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._capacity = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
        self._peak, self._grown = 0, time.monotonic()

    def look(self) -> None:
        if (peak := torch.cuda.max_memory_reserved(self._index)) > self._peak:
            self._peak, self._grown = peak, time.monotonic()

    @property
    def is_steady(self) -> bool:
        """Until its memory has stopped growing, nobody can tell what the program will need."""
        return time.monotonic() - self._grown >= STEADY_SECONDS

    @property
    def spare_bytes(self) -> int:
        """Half of what the program has never used, less the runner itself."""
        return (self._capacity - self._peak) // 2 - _CONTEXT_BYTES

    def fits(self, task: Task) -> bool:
        specs = (*task.workload.present.values(), *task.outputs.values())
        return _COPIES * sum(spec.nbytes for spec in specs if spec) <= self.spare_bytes


_of_card = cache(Room)


def room_on(device: Device) -> Room | None:
    """None for a CPU: when the host runs out of memory, Linux kills a worker first."""
    return _of_card(device.index) if device.kind == "cuda" else None
