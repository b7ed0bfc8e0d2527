"""Everything that a runner keeps for one workload: its cases, its timed tensors and its loaded kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Any

from ..backends.request import Request
from ..checking.agreement import unsteady
from ..checking.cases import BETWEEN, Case
from ..checking.check import POISONS, WrongResultError
from ..checking.compare import compare
from ..checking.existing import KernelChecks
from ..checking.tensors import Allocation
from ..core.space import config_key
from ..core.workload import TensorSpec, Workload
from ..runtime import kernels
from ..runtime.launch import Launch, make_launch
from ..timing.timer import Call, Sampler, Stopwatch, floor_us, waits_for_device
from .checker import Checker, where
from .task import Candidate, Task

_SMALL_BYTES = 32 << 20  # below this, every candidate meets every case; above, only finalists do


class Evaluator(Checker):
    def __init__(self, task: Task, others: Sequence[KernelChecks] = ()) -> None:
        super().__init__(task, others)
        self._kernels: dict[Path, kernels.Kernel] = {}
        self._kept = len(self.recipes) if self.footprint <= _SMALL_BYTES else 1
        self.cases = list(self.make_cases(self.recipes[: self._kept]))
        mutated = self.op.mutated(self.workload)
        timed, is_given = self.cases[0].values, task.tensors is not None
        self.stopwatch = Stopwatch(
            self.workload, timed, mutated, self.footprint, self.device, is_given, bool(self.op.constants)
        )
        self.size = self.footprint * (2 * len(self.cases) + len(self.stopwatch.sets))
        self._load_libraries()
        self.between: tuple[Workload, Stopwatch] | None = None
        self._passed: set[tuple[Path, str]] = set()  # binaries that have met the kept cases

    def _load_libraries(self) -> None:
        """The first use of each of PyTorch's kernels loads it, which must not count toward a config's time-out."""
        Allocation(TensorSpec((1,), "float32"), self.device.torch, POISONS[0]).overrun()
        for name, expected in self.cases[0].expected.items():
            sample = expected.reshape(-1)[:8]
            compare(sample, sample, self.tolerances[name])

    def prepare_between(self) -> None:
        """A range is also timed in its middle: the config that wins on whole tiles can lose by half on ragged ones."""
        recipes = [each for each in self.recipes if each.name == BETWEEN and self.task.tensors is None]
        for case in self.make_cases(recipes):
            workload, mutated = case.recipe.workload, self.op.mutated(self.workload)
            stopwatch = Stopwatch(
                workload, case.values, mutated, self.footprint, self.device, has_constants=bool(self.op.constants)
            )
            self.between = workload, stopwatch
            self.size += self.footprint * (1 + len(stopwatch.sets))

    def floor_us(self) -> float | None:
        """Of the times that `search_sampler` gives."""
        workloads = [self.workload, *(self.between or ())[:1]]
        floors = [floor for each in workloads if (floor := floor_us(self.device, self.op.traffic(each))) is not None]
        return fmean(floors) if floors else None

    def kernel(self, candidate: Candidate) -> kernels.Kernel:
        known = self._kernels.get(candidate.binary.path)
        if known is None or known.binary != candidate.binary:
            known = self._kernels[candidate.binary.path] = kernels.load(candidate.binary, self.device.kind)
        return known

    def other_cases(self) -> Iterator[Case]:
        """Those too large to keep."""
        return self.make_cases(self.recipes[self._kept :])

    def check(self, candidate: Candidate, case: Case) -> None:
        if case.recipe.name not in candidate.left_out:
            self.check_kernel(candidate.config, self.kernel(candidate), case)

    def check_kept_cases(self, candidate: Candidate, before_each: Callable[[], None]) -> None:
        if (key := (candidate.binary.library, config_key(candidate.config))) not in self._passed:
            for case in self.cases:
                before_each()
                self.check(candidate, case)
            self._passed.add(key)

    def check_again(self, candidate: Candidate) -> None:
        """On the first case. With no reference, two runs must agree."""
        case = self.cases[0]
        if self.op.has_reference:
            self.check(candidate, case)
        elif self.is_binding and (flaw := self.ballot(candidate.config, self.kernel(candidate), case).flaw):
            raise WrongResultError(unsteady(where(case), flaw))

    def launch(self, candidate: Candidate) -> Launch:
        return make_launch(self.task.request(candidate.config), self.kernel(candidate))

    def sampler(self, candidate: Candidate) -> Sampler:
        return self.stopwatch.sampler(self.launch(candidate))

    def between_sampler(self, candidate: Candidate) -> Sampler:
        assert self.between is not None
        workload, stopwatch = self.between
        if BETWEEN in candidate.left_out:  # it must gain nothing on those that serve a middle above the row's size
            growth = prod(workload.dynamic_sizes.values()) / prod(self.workload.dynamic_sizes.values())
            sample = self.sampler(candidate)
            return lambda: max(growth, 1) * sample()
        request = Request.of(self.op, workload, candidate.config, self.device)
        return stopwatch.sampler(make_launch(request, self.kernel(candidate)))

    def search_sampler(self, candidate: Candidate) -> Sampler:
        samplers = [self.sampler(candidate), *([self.between_sampler(candidate)] if self.between else [])]
        return lambda: fmean(sample() for sample in samplers)

    def torch_call(self, *arguments: Any) -> Any:
        return self.op.run_torch(dict(zip(self.op.names, arguments, strict=True)))

    def baseline_sampler(self, call: Call, stopwatch: Stopwatch | None = None) -> Sampler:
        stopwatch = stopwatch or self.stopwatch
        if self.device.kind == "cuda" and waits_for_device(partial(stopwatch.run, call)):
            return stopwatch.stream_sampler(call)
        return stopwatch.sampler(call)
