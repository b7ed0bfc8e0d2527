"""Everything that a worker keeps for one workload: its cases, its timed tensors and its loaded kernels."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..checking.cases import Case, serves
from ..checking.check import POISONS
from ..checking.checker import Checker
from ..checking.compare import compare
from ..checking.existing import with_kernel_checks
from ..checking.tensors import Allocation
from ..core.device import Device
from ..core.errors import MachineError
from ..core.space import Config, config_key
from ..core.workload import TensorSpec, Workload
from ..definition.op import Op
from ..runtime import kernels
from ..runtime.launch import make_launch
from ..store.binaries import Binaries, Binary
from ..timing.timer import Call, Sampler, Stopwatch, waits_for_device

Key = TypeVar("Key")

_SMALL_BYTES = 32 << 20  # below this, every candidate meets every case; above, only finalists do
_CLEARLY_SLOW = 1.25
_SAMPLES = 9
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUND_SECONDS = 11, 41, 0.25


class Station(Checker):
    def __init__(self, op: Op, workload: Workload, device: Device, cache_dir: Path, inputs: str | None) -> None:
        op, others = with_kernel_checks(op, workload, device)
        super().__init__(op, workload, device, inputs, others)
        self.binaries = Binaries(cache_dir)
        self._kernels: dict[str, kernels.Kernel] = {}
        self._kept = len(self.recipes) if self.footprint <= _SMALL_BYTES else 1
        self.cases = list(self.make_cases(self.recipes[: self._kept]))
        self.stopwatch = Stopwatch(workload, self.cases[0].values, op.mutated(workload), self.footprint, device)
        self.size = self.footprint * (2 * len(self.cases) + len(self.stopwatch.sets))
        self._load_libraries()
        self.passed: set[tuple[Path, str]] = set()  # binaries that have met the kept cases

    def _load_libraries(self) -> None:
        """The first use of each of PyTorch's kernels loads it, which must not count toward a config's time-out."""
        Allocation(TensorSpec((1,), "float32"), self.device.torch, POISONS[0]).overrun()
        for name, expected in self.cases[0].expected.items():
            sample = expected.reshape(-1)[:8]
            compare(sample, sample, self.tolerances[name])

    def kernel(self, config: Config, binary: Binary | None = None) -> kernels.Kernel:
        """A builder's `binary` spares the runner a trace."""
        key = config_key(config)
        if binary is not None:
            self._kernels[key] = kernels.load(binary, self.device.kind)
        elif key not in self._kernels:
            if (kernel := kernels.find(self.request(config), self.binaries)) is None:
                raise MachineError("its binary is missing from the cache, or cannot be loaded")
            self._kernels[key] = kernel
        return self._kernels[key]

    def other_cases(self) -> Iterator[Case]:
        """Those too large to keep."""
        return self.make_cases(self.recipes[self._kept :])

    def check(self, config: Config, case: Case) -> None:
        workload = case.recipe.workload
        if workload == self.workload or serves(self.op, config, workload, self.device):
            self.check_kernel(config, self.kernel(config), case)

    def check_kept_cases(self, config: Config, before_each: Callable[[], None]) -> None:
        binary = self.kernel(config).binary
        if (key := (binary.library, config_key(config))) not in self.passed:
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
