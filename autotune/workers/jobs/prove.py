"""The jobs behind `prover.py`."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch

from ...checking.cases import Recipe, in_unit_interval
from ...checking.existing import KernelChecks
from ...core.device import Device
from ...core.errors import is_shortage
from ...runtime import kernels
from ..checker import Checker
from ..events import Failed
from ..reporter import Reporter, classify
from ..sending import SentTask
from ..task import Candidate, Task


def warm_up(report: Reporter, device: Device) -> None:
    if device.kind == "cuda":
        torch.cuda.set_device(device.index)
        torch.zeros(1, device=device.torch)
    else:
        torch.set_num_threads(device.units)


def prove(report: Reporter, sent: SentTask, candidate: Candidate) -> None:
    """Sends `Failed` unless the kernel passes. An error that is raised is the workload's, and no verdict."""

    def check(task: Task, others: Sequence[KernelChecks]) -> Failed | None:
        checker = Checker(task, others)
        chosen = [recipe for recipe in checker.recipes if recipe.name not in candidate.left_out]
        try:
            return _failure(report, checker, candidate, chosen)
        except Exception as error:
            if is_shortage(error):
                raise
            # An op that was never tuned may have no generator, and take only probabilities, say.
            return _failure(report, checker, candidate, list(map(in_unit_interval, chosen)))

    def retire() -> None:
        report.sound = False  # the next caller of an op of this name may mean another

    warm_up(report, sent.device)
    if failure := sent.open(check, on_import=retire):
        report.sound = False
        report.send(failure)
    elif sent.device.kind == "cuda" and report.sound:
        gc.collect()
        torch.cuda.empty_cache()


def prove_for_call(report: Reporter, sent: SentTask, candidate: Candidate) -> None:
    """Its worker then idles beside the caller, who on a full card may soon need even that worker's context."""
    prove(report, sent, candidate)
    if sent.device.kind == "cuda" and report.sound:
        free, total = torch.cuda.mem_get_info()
        report.sound = free > total / 2


def _failure(report: Reporter, checker: Checker, candidate: Candidate, recipes: list[Recipe]) -> Failed | None:
    """Raises if the reference refuses the data, or the kernel reports it as bad."""
    kernel = kernels.load(candidate.binary, checker.device.kind)
    reports = [repr(error) for error in checker.task.request(candidate.config).template.raises.values()]
    report.preparing()
    for case in checker.make_cases(recipes):
        report.step([0], checker.task.timeout)
        try:
            checker.check_kernel(candidate.config, kernel, case)
        except Exception as error:
            report.preparing()
            if repr(error) in reports:
                raise
            return Failed(0, *classify(error))
        del case  # before the next one is made
        report.preparing()
    return None
