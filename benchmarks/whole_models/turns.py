"""What a job's process needs to wait for its kernels and its turn, and to time several things fairly."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from plan import Job, Setup

Sample = TypeVar("Sample")
_LEAST_ROUNDS = 4
_PAUSE_SECONDS = {"cuda": 1.0, "cpu": 20.0}  # a step on the CPU takes cores from the builds
_CONTEXT_GIGABYTES = 0.8


@dataclass
class Turn:
    job: Job
    setup: Setup
    deadline: float  # for getting ready
    connection: Connection
    is_built: bool = True  # False once a wait has run out of time

    def synchronize(self) -> None:
        if self.job.device == "cuda":
            torch.cuda.synchronize()

    def free_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def wait_for_kernels(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """`meanwhile` is called now and then."""
        import autotune

        waiter = threading.Thread(target=autotune.wait, daemon=True)
        waiter.start()
        while True:
            waiter.join(min(max(self.deadline - time.monotonic(), 0.1), _PAUSE_SECONDS[self.job.device]))
            self.is_built = not waiter.is_alive()
            if self.is_built or time.monotonic() > self.deadline:
                return
            meanwhile()

    def take(self) -> None:
        """Returns when no other job is at work."""
        self.synchronize()
        self.free_memory()
        gc.freeze()  # a full collection in one sample would outweigh it
        held = torch.cuda.memory_reserved() / 2**30 + _CONTEXT_GIGABYTES if self.job.device == "cuda" else 0.0
        self.connection.send(("ready", held))
        self.connection.recv()

    def tell(self, **figures: Any) -> None:
        """They take the place of those that it has told before."""
        self.connection.send(("result", figures | ({} if self.is_built else {"still_building": True})))


def in_turns(samplers: Mapping[str, Callable[[], Sample]], seconds: float) -> dict[str, list[Sample]]:
    """Every other round goes backwards, so that a drift of the machine's speed favours nobody."""
    for sample in samplers.values():
        sample()
    samples: dict[str, list[Sample]] = {name: [] for name in samplers}
    order, end, rounds = list(samplers), time.monotonic() + seconds, 0
    while rounds < _LEAST_ROUNDS or time.monotonic() < end:
        for name in order:
            samples[name].append(samplers[name]())
        order, rounds = order[::-1], rounds + 1
    return samples


def ratio_of(ours: list[float], theirs: list[float]) -> dict[str, Any]:
    """The median over the rounds, and its quartiles."""
    low, middle, high = statistics.quantiles((a / b for a, b in zip(ours, theirs, strict=True)), method="inclusive")
    return {"ratio": round(middle, 4), "quartiles": [round(low, 4), round(high, 4)]}


def served_by(call: Callable[[], object]) -> dict[str, int]:
    import autotune

    before = autotune.stats()
    call()
    return {source: count - before[source] for source, count in autotune.stats().items() if count != before[source]}
