"""A workload's cases, and the check of a kernel on them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..backends.request import Request
from ..checking.agreement import Ballot, Differ, Poll
from ..checking.cases import Case, Recipe, make_case, recipes
from ..checking.check import POISONS, MakeLaunch, Results, WrongResultError, check, difference, run
from ..checking.existing import KernelChecks
from ..checking.given import AS_GIVEN
from ..core.device import Device
from ..core.errors import CheckError
from ..core.space import Config
from ..definition.modes import MODES
from ..definition.tolerance import Tolerance, tolerances
from ..runtime.kernels import Kernel, load
from ..runtime.launch import make_launch
from .task import Candidate, Task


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
        self.recipes = list(filter(self._is_wanted, recipes(op, workload, task.inputs, task.tensors, task.kept)))
        self.polls: dict[str, Poll[Candidate]] = {}  # of a search that votes, by problem
        self.is_binding = (
            op.needs_majority and not op.has_reference
        )  # what a reference leaves out may be free to differ

    def _is_wanted(self, recipe: Recipe) -> bool:
        """Only a reference can tell whether other integers are valid."""
        if self.op.cases is not None:
            return recipe.name in self.op.cases
        return self.op.has_reference or recipe.given is not None or not recipe.is_optional

    def activate(self) -> None:
        for name in self.op.modes:
            if MODES[name].read() != self.workload.statics[name]:  # writing one of them imports Inductor
                MODES[name].write(self.workload.statics[name])

    def make_cases(self, chosen: Iterable[Recipe]) -> Iterator[Case]:
        """One at a time, since they may be large."""
        return filter(None, (make_case(self.op, recipe, self.device.torch) for recipe in chosen))

    def check_kernel(self, config: Config, kernel: Kernel, case: Case) -> None:
        if not self.op.has_reference:
            self._check_by_witnesses(config, kernel, case)
            return
        poison = POISONS[[each.name for each in self.recipes].index(case.recipe.name) % len(POISONS)]
        check(case, self._launcher(config, kernel, case), self._allowed(case), self.device.torch, poison, self.others)
        if self.op.unreferenced and self.task.witnesses:
            self._check_by_witnesses(config, kernel, case)

    def _check_by_witnesses(self, config: Config, kernel: Kernel, case: Case) -> None:
        if self.task.witnesses is None:
            raise CheckError(f"{self.op.name} has no reference, and no winner for it to agree with; tune it first")
        others = (
            each for each in self.task.witnesses if each.config != config and case.recipe.name not in each.left_out
        )
        voters = [(config, kernel), *((each.config, load(each.binary, self.device.kind)) for each in others)]
        poll = Poll[tuple[Config, Kernel]](lambda voter: voter[0], where(case), self.is_binding)
        for voter in voters:
            poll.add(voter, lambda voter: self.ballot(*voter, case), self.differ(case))
        for voter, passes, message in poll.verdicts():
            if voter is voters[0] and not passes and not self.is_chaotic(*voters[-1], case):
                raise WrongResultError(message)

    def may_be_unfit(self, recipe: Recipe) -> bool:
        """Whether its floats are of our choosing, and the check means something without them."""
        is_added = recipe.is_optional or (self.task.tensors is not None and recipe.name not in AS_GIVEN)
        return is_added and not self.op.has_blank_values

    def is_chaotic(self, config: Config, kernel: Kernel, case: Case) -> bool:
        """Whether floats that were drawn in place of the user's are unfit for a vote, as they are for a solver.

        If a change in their last bits changes the results, then so may the order of a right kernel's arithmetic.
        """
        recipe = case.recipe
        if not self.may_be_unfit(recipe):
            return False
        nudged = replace(recipe, reshape_values=lambda tensor: _nudged(recipe.reshape_values(tensor)))
        if recipe.is_optional and recipe.generator:  # a drop-in's, which replaces all that is drawn
            tensors = {name: case.values[name].contiguous().clone() for name in recipe.workload.present}
            nudged = replace(recipe, generator=lambda: {name: _nudged(each) for name, each in tensors.items()})
        ours, *others = (self.ballot(config, kernel, each) for each in (case, *self.make_cases([nudged])))
        return any(each.difference(ours, self.differ(case)) for each in others)

    def ballot(self, config: Config, kernel: Kernel, case: Case) -> Ballot:
        run_with = partial(run, case, self._launcher(config, kernel, case), self.device.torch)
        if not self.op.has_reference:
            return Ballot.of(run_with, self.op.output_names, self.differ(case))

        def unreferenced(poison: int) -> Results:
            return {name: each for name, each in run_with(poison).items() if name in self.op.unreferenced}

        return Ballot.of(unreferenced, self.op.output_names, self.differ(case))

    def differ(self, case: Case) -> Differ:
        """Between configs."""
        if self.op.has_reference and self.op.compare_unreferenced:
            return partial(self.op.compare_unreferenced, values=case.values)
        return partial(difference, case, self._allowed(case))

    def _launcher(self, config: Config, kernel: Kernel, case: Case) -> MakeLaunch:
        workload = case.recipe.workload
        is_own = workload is self.workload
        request = self.task.request(config) if is_own else Request.of(self.op, workload, config, self.device)
        return partial(make_launch, request, kernel)

    def _allowed(self, case: Case) -> dict[str, Tolerance]:
        workload = case.recipe.workload
        return self.tolerances if workload is self.workload else tolerances(self.op, workload)


def _nudged(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() and tensor.itemsize > 1:
        tensor.view(-1)[::5].mul_(1 + max(torch.finfo(tensor.dtype).eps, 2**-21))
    return tensor


def where(case: Case) -> str:
    return f"on the {case.recipe.name} inputs"
