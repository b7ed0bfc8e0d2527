"""What the generic strategies of both devices share.

A generic kernel serves many shapes, so its `Walk` is split in two: the form, which is its config and is built in,
and the sizes, which it is given at run time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from autotune import Device, TensorSpec, Workload

from ..pieces.types import Expr
from .layout import Term
from .problem import DENSE, Access, FormulaOf, Walk, problem_of

OperandForms = Mapping[str, Sequence[Any]]
"""For each operand its mode, and then a pair for each of its terms: whether it divides, and whether it wraps."""


class Form(TypedDict):
    width: int
    flat: bool
    operands: OperandForms


def form(formula_of: FormulaOf, workload: Workload, device: Device) -> Form:
    problem = problem_of(formula_of, workload)
    walk = problem.walk(problem.width(16) if device.kind == "cuda" else 1)
    operands = {
        name: [access.mode, *([term.divisor != 1, term.size is not None] for term in access.terms)]
        for name, access in walk.accesses.items()
    }
    return {"width": walk.width, "flat": walk.is_flat, "operands": operands}


def sizes(formula_of: FormulaOf, workload: Workload, width: int) -> dict[str, int]:
    """By the names of the kernel's parameters."""
    walk = problem_of(formula_of, workload).walk(width)
    found = {"walk_count": walk.count, "walk_run": walk.run}
    for index, access in enumerate(walk.accesses.values()):
        found |= {f"walk_step{index}": access.step, f"walk_extent{index}": access.extent}
        for position, term in enumerate(access.terms):
            found |= {f"walk_{field}{index}_{position}": value or 0 for field, value in term._asdict().items()}
    return found


def walk_of(width: int, flat: bool, operands: OperandForms, size: Callable[[str], Expr]) -> Walk:
    """The two halves joined, inside a kernel. `size` is asked once for each of the `sizes` that the form needs."""
    accesses = {}
    for index, (name, (mode, *forms)) in enumerate(operands.items()):
        terms = tuple(
            Term(
                size(f"walk_divisor{index}_{position}") if divides else 1,
                size(f"walk_size{index}_{position}") if wraps else None,
                1 if mode == DENSE else size(f"walk_stride{index}_{position}"),
            )
            for position, (divides, wraps) in enumerate(forms)
        )
        step = 1 if mode == DENSE else size(f"walk_step{index}") if forms and not forms[0][0] else 0
        accesses[name] = Access(mode, terms, step, size(f"walk_extent{index}"))
    return Walk(size("walk_count"), size("walk_run"), width, is_flat=flat, is_large=True, accesses=accesses)


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    """A generic kernel takes tensors of one dimension as contiguous."""
    return {name: spec.packed() for name, spec in workload.present.items() if spec.ndim == 1 and spec.strides}
