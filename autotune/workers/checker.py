"""A workload's cases, and the check of a kernel on them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from ..backends.request import Request
from ..checking.cases import Case, Recipe, make_case, recipes
from ..checking.check import POISONS, check
from ..checking.existing import KernelChecks
from ..core.device import Device
from ..core.space import Config
from ..definition.modes import MODES
from ..definition.tolerance import tolerances
from ..runtime.kernels import Kernel
from ..runtime.launch import make_launch
from .task import Task


def memory_of(device: Device) -> int:
    if device.kind == "cuda":
        return torch.cuda.get_device_properties(device.index).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Checker:
    def __init__(self, task: Task, others: Sequence[KernelChecks] = ()) -> None:
        self.task, self.others = task, others
        op, workload, device = self.op, self.workload, self.device = task.op, task.workload, task.device
        self.tolerances = tolerances(op, workload)
        self.footprint = sum(spec.nbytes for spec in (*workload.present.values(), *task.outputs.values()) if spec)
        if self.footprint > memory_of(device):
            raise MemoryError(
                f"its tensors take {self.footprint / 2**30:.1f} GiB of {memory_of(device) / 2**30:.1f} GiB"
            )
        self.activate()
        self.recipes = recipes(op, workload, task.inputs, task.tensors, task.kept)

    def activate(self) -> None:
        for name in self.op.modes:
            if MODES[name].read() != self.workload.statics[name]:  # writing one of them imports Inductor
                MODES[name].write(self.workload.statics[name])

    def make_cases(self, chosen: Iterable[Recipe]) -> Iterator[Case]:
        """One at a time, since they may be large."""
        return filter(None, (make_case(self.op, recipe, self.device.torch) for recipe in chosen))

    def check_kernel(self, config: Config, kernel: Kernel, case: Case) -> None:
        workload = case.recipe.workload
        is_own = workload is self.workload
        request = self.task.request(config) if is_own else Request.of(self.op, workload, config, self.device)
        poison = POISONS[[each.name for each in self.recipes].index(case.recipe.name) % len(POISONS)]
        allowed = self.tolerances if is_own else tolerances(self.op, workload)
        check(case, partial(make_launch, request, kernel), allowed, self.device.torch, poison, self.others)
