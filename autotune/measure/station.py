"""Everything that a worker keeps for one workload: its cases, its timed tensors and its loaded kernels."""

from __future__ import annotations

import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..backends.request import Request
from ..definition.modes import MODES
from ..definition.op import Op
from ..definition.tolerance import tolerances
from ..device import Device
from ..errors import BuildError
from ..runtime import kernels
from ..runtime.launch import make_launch
from ..space import Config
from ..workload import TensorSpec, Workload
from .cases import Case, make_case, recipes
from .check import POISONS, check, compare
from .tensors import Allocation
from .timing import Call, Sampler, Stopwatch, waits_for_device

Key = TypeVar("Key")

_SMALL_BYTES = 32 << 20  # below this, every candidate meets every case; above, only finalists do
_CLEARLY_SLOW = 1.25
_SAMPLES = 9
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUND_SECONDS = 11, 41, 0.25


def memory_of(device: Device) -> int:
    if device.kind == "cuda":
        return torch.cuda.get_device_properties(device.index).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Station:
    def __init__(self, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None) -> None:
        self.op, self.workload, self.device, self.cache_dir = op, workload, device, cache_dir
        self.outputs, self.tolerances = op.output_specs(workload), tolerances(op, workload)
        self.footprint = sum(spec.nbytes for spec in (*workload.present.values(), *self.outputs.values()) if spec)
        if self.footprint > memory_of(device):
            raise MemoryError(
                f"its tensors take {self.footprint / 2**30:.1f} GiB of {memory_of(device) / 2**30:.1f} GiB"
            )
        self.activate()
        self.recipes = recipes(op, workload, inputs)
        self.small = self.footprint <= _SMALL_BYTES
        self.cases = [make_case(op, recipe, device.torch) for recipe in self.recipes[: None if self.small else 1]]
        self.stopwatch = Stopwatch(workload, self.cases[0].values, op.mutated(workload), self.footprint, device)
        self.size = self.footprint * (2 * len(self.cases) + len(self.stopwatch.sets))
        self._load_libraries()
        self.passed: set[str] = set()  # binaries that have met the kept cases

    def _load_libraries(self) -> None:
        """The first use of each of PyTorch's kernels loads it, which must not count toward a config's time-out."""
        Allocation(TensorSpec((1,), "float32"), self.device.torch, POISONS[0]).overrun()
        for name, expected in self.cases[0].expected.items():
            sample = expected.reshape(-1)[:8]
            compare(sample, sample, self.tolerances[name])

    def activate(self) -> None:
        for name in self.op.modes:
            MODES[name].write(self.workload.statics[name])

    def request(self, config: Config, workload: Workload | None = None) -> Request:
        if workload is None or workload is self.workload:
            return Request(self.op, self.workload, config, self.device, self.outputs)
        return Request(self.op, workload, config, self.device, self.op.output_specs(workload))

    def kernel(self, config: Config) -> kernels.Kernel:
        if (kernel := kernels.find(self.request(config), self.cache_dir)) is None:
            raise BuildError("its binary is missing from the cache, or cannot be loaded")
        return kernel

    def other_cases(self) -> Iterator[Case]:
        """Those too large to keep, one at a time."""
        for recipe in self.recipes[len(self.cases) :]:
            yield make_case(self.op, recipe, self.device.torch)

    def check(self, config: Config, case: Case) -> None:
        workload = case.recipe.workload
        launch = partial(make_launch, self.request(config, workload), self.kernel(config))
        poison = POISONS[self.recipes.index(case.recipe) % len(POISONS)]
        allowed = self.tolerances if workload is self.workload else tolerances(self.op, workload)
        check(self.op, case, launch, allowed, self.device.torch, poison)

    def check_kept_cases(self, config: Config, before_each: Callable[[], None]) -> None:
        if (key := self.request(config).key) not in self.passed:
            for case in self.cases:
                before_each()
                self.check(config, case)
            self.passed.add(key)

    def sampler(self, config: Config) -> Sampler:
        return self.stopwatch.sampler(make_launch(self.request(config), self.kernel(config)))

    def lone_sampler(self, config: Config) -> Sampler:
        return self.stopwatch.lone_sampler(make_launch(self.request(config), self.kernel(config)))

    def torch_call(self, *arguments: Any) -> Any:
        return self.op.run_torch(dict(zip(self.op.names, arguments, strict=True)))

    def baseline_sampler(self, call: Call) -> Sampler:
        if self.device.kind == "cuda" and waits_for_device(partial(call, *self.stopwatch.sets[0])):
            return self.stopwatch.stream_sampler(call)
        return self.stopwatch.sampler(call)


def quick_time(sampler: Sampler, best_us: float | None, before_each: Callable[[], None]) -> float:
    """A candidate whose best sample is clearly slow gets two; any other gets nine."""
    samples: list[float] = []
    while len(samples) < _SAMPLES and not (len(samples) >= 2 and best_us and min(samples) > _CLEARLY_SLOW * best_us):
        before_each()
        samples.append(sampler())
    return statistics.median_low(samples)


def interleave(samplers: Mapping[Key, Sampler], before_each: Callable[[Key], None]) -> dict[Key, list[float]]:
    """Samples taken in rounds of shuffled order, so that drift in clocks or load falls on all contenders alike."""
    samples: dict[Key, list[float]] = {key: [] for key in samplers}
    order, shuffler, start = list(samplers), random.Random(0), time.monotonic()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() - start > _ROUND_SECONDS:
            break
        shuffler.shuffle(order)
        for key in order:
            before_each(key)
            samples[key].append(samplers[key]())
    return samples
