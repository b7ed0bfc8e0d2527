"""The worker's side of `prover`."""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import sys
from collections.abc import Collection
from typing import Any

import torch

from ..checking import switches
from ..checking.cases import Recipe, in_unit_interval
from ..checking.checker import Checker
from ..checking.existing import with_kernel_checks
from ..commands.record import FOLDERS
from ..core.device import Device
from ..core.errors import DefinitionError, is_shortage
from ..core.space import Config
from ..definition.reference import calls_hash
from ..runtime import kernels, settings
from ..store.binaries import Binary
from .jobs import Reporter, classify
from .origin import Origin
from .pool import WORKER_TEMP

_RUN_SECONDS = 60.0


def _become(process: dict[str, Any]) -> None:
    ours = {name: os.environ[name] for name in (WORKER_TEMP, "TMPDIR")}
    os.environ.clear()
    os.environ.update(process["environment"] | ours)
    os.environ.pop(FOLDERS, None)
    os.chdir(process["folder"])
    sys.path[:] = process["path"]
    switches.write(process["switches"])
    settings.configure(on_miss="torch", allow_torch=True)  # for a reference that calls ops


def warm_up(report: Reporter, process: dict[str, Any], device: Device) -> None:
    _become(process)
    if device.kind == "cuda":
        torch.cuda.set_device(device.index)
        torch.zeros(1, device=device.torch)
        importlib.import_module("tvm_ffi")


def _outcome(
    report: Reporter, checker: Checker, config: Config, kernel: kernels.Kernel, recipes: list[Recipe]
) -> tuple[str, str]:
    """Raises if the reference refuses the data, or the kernel reports it as bad."""
    reports = [repr(error) for error in checker.request(config).template.raises.values()]
    report.preparing()
    for case in checker.make_cases(recipes):
        report.step([0], _RUN_SECONDS)
        try:
            checker.check_kernel(config, kernel, case)
        except Exception as error:
            report.preparing()
            if repr(error) in reports:
                raise
            report.sound = False
            return classify(error)
        del case  # before the next one is made
        report.preparing()
    return "ok", ""


def prove(
    report: Reporter,
    process: dict[str, Any],
    origin: Origin | None,
    payload: bytes,
    binary: Binary,
    calls: str | None,
    left_out: Collection[str],
) -> None:
    """Sends `outcome`. An error that is raised is the workload's, and no verdict on the kernel.

    The op is in the payload, or else imported from `origin`. `calls` is what its reference does for the caller.
    """
    _become(process)
    imported = origin and origin.load()
    op, others, workload, config, device = pickle.loads(payload)
    if imported:
        op, others = with_kernel_checks(imported, workload, device)
        report.sound = False  # the next caller of an op of this name may mean another
    if calls and calls_hash(op, workload) != calls:
        raise DefinitionError("its reference reads a value that another process does not see")
    if device.kind == "cpu":
        torch.set_num_threads(device.units)
    checker, kernel = Checker(op, workload, device, None, others), kernels.load(binary, device.kind)
    chosen = [recipe for recipe in checker.recipes if recipe.name not in left_out]
    try:
        outcome = _outcome(report, checker, config, kernel, chosen)
    except Exception as error:
        if is_shortage(error):
            raise
        # An op that was never tuned may have no generator, and take only probabilities, say.
        outcome = _outcome(report, checker, config, kernel, list(map(in_unit_interval, chosen)))
    report.send("outcome", outcome)
    if device.kind == "cuda" and report.sound:
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        report.sound = free > total / 2  # else the caller may soon need even this worker's context
