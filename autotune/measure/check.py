"""Proves a kernel right on one case: every element, the guard bands, and the inputs that it must not change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..definition.op import Op
from ..definition.tolerance import Tolerance
from ..runtime.launch import Allocator, Launch
from ..workload import TensorSpec
from .cases import Case
from .tensors import Allocation, bits

POISONS = (0xFF, 0x7B)
"""The first is NaN in every float dtype. The second shows an unwritten element whose right value is NaN or -1."""

_CHUNK = 1 << 26  # elements compared at once, to bound the temporaries


class WrongResultError(Exception):
    """`strayed`: it wrote outside its buffers, so nothing in this process can be trusted any more."""

    def __init__(self, message: str, strayed: bool = False) -> None:
        super().__init__(message)
        self.strayed = strayed


def check(
    op: Op,
    case: Case,
    make_launch: Callable[[Allocator], Launch],
    tolerances: Mapping[str, Tolerance],
    device: torch.device,
    poison: int,
) -> None:
    workload, where = case.recipe.workload, f"on the {case.recipe.name} inputs"
    buffers = {
        name: Allocation(spec, device, poison).holding(case.values[name]) for name, spec in workload.present.items()
    }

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
        if name not in mutated and not torch.equal(bits(arguments[name]), bits(case.values[name])):
            raise WrongResultError(f"changed {name}, which is not declared as mutated, {where}")
    for name, expected in case.expected.items():
        if difference := compare(arguments[name] if name in mutated else results[name], expected, tolerances[name]):
            raise WrongResultError(f"{name} differs from the reference {where}: {difference}")


def compare(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> str | None:
    """How `actual` misses `expected`, or None. NaN must meet NaN, and an infinity its like."""
    if expected.numel() == 0:
        return None
    if actual.dtype == torch.bool:  # a poisoned byte would read as True
        actual, expected = bits(actual), expected.to(torch.uint8)
    pairs = list(zip(actual.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True))
    exact = not any(tolerance) and not expected.is_floating_point()
    wide = expected.dtype if exact or expected.is_complex() or expected.dtype == torch.float64 else torch.float32
    atol = tolerance.atol
    if tolerance.scaled:
        squares = sum(wanted.to(wide).abs().nan_to_num(0, 0, 0).double().square().sum() for _, wanted in pairs)
        atol += tolerance.scaled * (float(squares) / expected.numel()) ** 0.5
    count, example = 0, ""
    for index, (got, wanted) in enumerate(pairs):
        # Rounding the reference to the result's dtype may overflow, or flush to zero; the kernel may do the same.
        wrong = got.to(wide) != wanted.to(got.dtype).to(wide)
        if not exact:
            wrong &= ~torch.isclose(got.to(wide), wanted.to(wide), tolerance.rtol, atol, equal_nan=True)
        if wrong.any():
            first = int(wrong.to(torch.uint8).argmax())
            example = (
                example
                or f"element {index * _CHUNK + first} is {got[first].item():.6g}, not {wanted[first].item():.6g}"
            )
            count += int(wrong.sum())
    return f"{count} of {expected.numel()} elements; {example}" if count else None
