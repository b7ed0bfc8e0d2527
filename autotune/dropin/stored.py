"""Makes a stored winner's call again, for the commands that build and check it. Its script must have been imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from tilelang.autotuner.tuner import AutoTuneImpl

from ..core.device import Device
from ..core.workload import TensorSpec, Workload
from ..store.winners import Winner
from . import supply
from .calls import argument_from
from .decorator import TunedFunction
from .problem import Inputs, KernelCall, Problem


def remade(winner: Winner, device: Device) -> tuple[KernelCall, Problem] | None:
    """By any imported function of its name that gives its workload, whose key holds the program."""
    described = winner.search["call"]
    for function in _functions(described.get("function")):
        with suppress(Exception):  # from a namesake, or from a kernel that has been edited
            arguments = {name: _tensor(argument_from(each)) for name, each in described["arguments"].items()}
            args = [
                arguments.pop(name) for name in [*function.jit_impl.signature.parameters][: described["by_position"]]
            ]
            call, _ = function.kernel_call(args, arguments, device)
            problem = call.open(_inputs(winner))
            if problem.workload.key == winner.key:
                return call, problem
    return None


def _functions(name: Any) -> Iterator[TunedFunction]:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and isinstance(found := vars(module).get(name), AutoTuneImpl):
            yield TunedFunction.like(found)


def _inputs(winner: Winner) -> Inputs:
    """The values that it was tuned on are gone, and these only have their shapes."""
    if not winner.given:
        return Inputs()
    specs = {name: argument_from({"tensor": each}) for name, each in winner.workload["tensors"].items()}
    return Inputs(winner.row | supply.draw("Auto", supply.FIRST, torch.device("cpu"), Workload("", specs)))


def _tensor(value: Any) -> Any:
    return value.empty("meta") if isinstance(value, TensorSpec) else value
