"""Proves a kernel right on one case: every element, the guard bands, and the inputs that it must not change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core.workload import TensorSpec
from ..definition.tolerance import Tolerance, allows_tf32, declared
from .cases import Case
from .compare import compare, too_many_steps
from .existing import KernelChecks
from .tensors import Allocation, copies

Allocator = Callable[[str, TensorSpec], Callable[[], torch.Tensor]]
"""Gives, for an output or a scratch buffer, the function that makes it."""
MakeLaunch = Callable[[Allocator], Callable[..., Sequence[torch.Tensor | None]]]
Results = Mapping[str, torch.Tensor]
"""A call's outputs and the arguments that it updated, by name."""

POISONS = (0xFF, 0x7B)
"""The first is NaN in every float dtype. The second shows an unwritten element whose right value is NaN or -1."""


class WrongResultError(Exception):
    """`strayed`: it wrote outside its buffers, so nothing in this process can be trusted any more."""

    def __init__(self, message: str, strayed: bool = False) -> None:
        super().__init__(message)
        self.strayed = strayed


def run(case: Case, make_launch: MakeLaunch, device: torch.device, poison: int) -> Results:
    """Raises if the kernel writes where it must not."""
    op, workload, where = case.op, case.recipe.workload, f"on the {case.recipe.name} inputs"
    buffers = copies(workload.present, case.values, device, poison)

    def allocator(slot: str, spec: TensorSpec) -> Callable[[], torch.Tensor]:
        buffers[slot] = Allocation(spec, device, poison)
        return lambda: buffers[slot].tensor

    arguments = {name: buffers[name].tensor if name in buffers else value for name, value in case.values.items()}
    results: dict[str, Any] = dict(zip(op.output_names, make_launch(allocator)(*arguments.values()), strict=True))
    overrun = torch.stack([buffer.overrun() for buffer in buffers.values()]).tolist()
    for name, strayed in zip(buffers, overrun, strict=True):
        if strayed:
            raise WrongResultError(f"wrote outside {name} {where}", strayed=True)
    mutated = op.mutated(workload)
    for name in workload.present:
        if name not in mutated and not buffers[name].holds(case.values[name], [buffers[each] for each in mutated]):
            raise WrongResultError(f"changed {name}, which is not declared as mutated, {where}")
    results |= {name: arguments[name] for name in mutated}
    return {name: result for name, result in results.items() if result is not None}


def difference(case: Case, tolerances: Mapping[str, Tolerance], actual: Results, expected: Results) -> str | None:
    """By the op's own comparison, if it has one."""
    if case.op.compare is not None:
        return case.op.compare_on.get(case.recipe.name, case.op.compare)(actual, expected, case.values)
    found = ((name, _difference(case, name, actual[name], each, tolerances[name])) for name, each in expected.items())
    return next((f"{name} differs in {how}" for name, how in found if how), None)


def check(
    case: Case,
    make_launch: MakeLaunch,
    tolerances: Mapping[str, Tolerance],
    device: torch.device,
    poison: int,
    others: Sequence[KernelChecks] = (),
) -> None:
    """Against the reference."""
    results, where = run(case, make_launch, device, poison), f"on the {case.recipe.name} inputs"
    advice = max((other.advice for other in others), default="")
    if case.op.compare is not None:
        if how := difference(case, tolerances, results, case.expected):
            raise WrongResultError(f"differs from the reference {where}: {how}")
    else:
        for name, expected in case.expected.items():
            if how := _difference(case, name, results[name], expected, tolerances[name]):
                raise WrongResultError(f"{name} differs from the reference {where}: {how}{advice}")
    for other in others:
        wanted = other.expected(case.values)
        if wanted and other.manual_check_prog:
            try:
                other.manual_check_prog([results[name] for name in wanted], list(wanted.values()))
            except AssertionError as error:
                raise WrongResultError(f"manual_check_prog failed {where}: {error}") from None
            continue
        for name, expected in wanted.items():
            # Its rounding is its own, so it need only agree with the reference as well as a kernel must.
            pair = expected.reshape(results[name].shape).to(results[name].dtype), case.expected[name]
            how = compare(results[name], expected, tolerances[name])
            if how and _difference(case, name, *pair, tolerances[name]):
                raise WrongResultError(f"{name} differs from ref_prog {where}: {how}")


def _difference(
    case: Case, name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> str | None:
    """A declared tolerance is the whole rule. A default one is only the quick way to pass."""
    difference, is_float8 = compare(actual, expected, tolerance), actual.is_floating_point() and actual.itemsize == 1
    if not (difference or is_float8):
        return None
    if name in declared(case.op, case.recipe.workload):
        return None if difference and _is_right_in_tf32(case, name, actual, tolerance) else difference
    if is_float8:
        return difference or too_many_steps(actual, expected)
    calibration = case.calibrations.get(name) if case.op.has_reference else None
    return None if calibration and calibration.admits(actual, tolerance) else difference


def _is_right_in_tf32(case: Case, name: str, actual: torch.Tensor, tolerance: Tolerance) -> bool:
    """Rounding errs in proportion to a sum's terms, which may dwarf the result that a tolerance goes by."""
    if not (case.op.has_reference and allows_tf32(case.op, case.recipe.workload, tolerance)):
        return False
    return any(compare(actual, each, tolerance) is None for each in case.as_with_tf32(name))
