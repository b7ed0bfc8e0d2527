"""A workload's cases, and the check of a kernel on them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from ..backends.request import Request
from ..core.device import Device
from ..core.space import Config
from ..core.workload import Workload
from ..definition.modes import MODES
from ..definition.op import Op
from ..definition.tolerance import tolerances
from ..runtime.kernels import Kernel
from ..runtime.launch import make_launch
from .cases import Case, Recipe, make_case, recipes
from .check import POISONS, check
from .existing import KernelChecks


def memory_of(device: Device) -> int:
    if device.kind == "cuda":
        return torch.cuda.get_device_properties(device.index).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Checker:
    def __init__(
        self, op: Op, workload: Workload, device: Device, inputs: str | None, others: Sequence[KernelChecks]
    ) -> None:
        self.op, self.workload, self.device, self.others = op, workload, device, others
        self.outputs, self.tolerances = op.output_specs(workload), tolerances(op, workload)
        self.footprint = sum(spec.nbytes for spec in (*workload.present.values(), *self.outputs.values()) if spec)
        if self.footprint > memory_of(device):
            raise MemoryError(
                f"its tensors take {self.footprint / 2**30:.1f} GiB of {memory_of(device) / 2**30:.1f} GiB"
            )
        self.activate()
        self.recipes = recipes(op, workload, inputs)

    def activate(self) -> None:
        for name in self.op.modes:
            MODES[name].write(self.workload.statics[name])

    def make_cases(self, chosen: Iterable[Recipe]) -> Iterator[Case]:
        """One at a time, since they may be large."""
        return filter(None, (make_case(self.op, recipe, self.device.torch) for recipe in chosen))

    def request(self, config: Config, workload: Workload | None = None) -> Request:
        if workload is None or workload is self.workload:
            return Request(self.op, self.workload, config, self.device, self.outputs)
        return Request.of(self.op, workload, config, self.device)

    def check_kernel(self, config: Config, kernel: Kernel, case: Case) -> None:
        workload = case.recipe.workload
        launch = partial(make_launch, self.request(config, workload), kernel)
        poison = POISONS[[each.name for each in self.recipes].index(case.recipe.name) % len(POISONS)]
        allowed = self.tolerances if workload is self.workload else tolerances(self.op, workload)
        check(case, launch, allowed, self.device.torch, poison, self.others)
