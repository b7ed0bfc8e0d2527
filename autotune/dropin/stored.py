"""Makes a stored winner's call again, for the commands that build and check it. Its script must have been imported."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from tilelang.autotuner.tuner import AutoTuneImpl

from ..core.device import Device
from ..core.workload import TensorSpec
from ..store.winners import Winner
from .calls import argument_from
from .decorator import TunedFunction
from .problem import Inputs, KernelCall, Problem


def remade(winner: Winner, device: Device) -> tuple[KernelCall, Problem] | None:
    """By any imported function of its name that gives its workload, whose key holds the program."""
    described = winner.search["call"]
    for function in _functions(described.get("function")):
        with suppress(Exception):  # from a namesake, or from a kernel that has been edited
            arguments = {name: _tensor(argument_from(each), "meta") for name, each in described["arguments"].items()}
            call = function.kernel_call(arguments, described["by_position"], device)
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
    return Inputs(winner.row | {name: _tensor(each, "cpu") for name, each in specs.items()}, are_incidental=True)


def _tensor(value: Any, device: str) -> Any:
    return value.empty(device) if isinstance(value, TensorSpec) else value
