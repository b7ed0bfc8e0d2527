"""A walk split in two: the form that a generic kernel is built for, and the sizes that it is given at run time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .layout import Term
from .problem import DENSE, Access, Walk


def form_of(walk: Walk) -> dict[str, Any]:
    """Of each operand: its mode, and for each term whether it divides and whether it wraps."""
    operands = {
        name: [access.mode, *([term.divisor > 1, term.size is not None] for term in access.terms)]
        for name, access in walk.accesses.items()
    }
    return {"width": walk.width, "flat": walk.is_flat, "operands": operands}


def sizes_of(walk: Walk) -> dict[str, int]:
    sizes = {"walk_count": walk.count, "walk_run": walk.run}
    for index, access in enumerate(walk.accesses.values()):
        sizes |= {f"walk_step{index}": access.step, f"walk_extent{index}": access.extent}
        for position, term in enumerate(access.terms):
            sizes |= {f"walk_{field}{index}_{position}": value or 0 for field, value in term._asdict().items()}
    return sizes


def walk_of(width: int, flat: bool, operands: Mapping[str, Any], size: Callable[[str], Any]) -> Walk:
    """`size` gives the kernel's parameter of a name."""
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
    return Walk(size("walk_count"), size("walk_run"), width, flat, True, accesses)
