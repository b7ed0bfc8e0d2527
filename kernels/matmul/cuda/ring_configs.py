"""What `ring` and `fused` cover, and a call as the product that their main loop takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autotune import Device, Workload

from ...pieces.hopper import defaults
from ...pieces.hopper.product import Plain, Product
from ...pieces.hopper.tiling import valid_for
from ..problem import ROLES, Matrix, Problem, first_product, spans_fit_int32
from .configs import hopper_covers, is_better_in_place


def product_of(workload: Workload) -> Product:
    problem = Problem.of(first_product(workload))
    left = Plain(problem.rows, problem.depth, problem.left.pitch, along_depth=not problem.left.transposed)
    right = Plain(problem.columns, problem.depth, problem.right.pitch, along_depth=problem.right.transposed)
    sizes = problem.rows, problem.columns, problem.depth
    product = Product(*sizes, problem.dtype, left, right, rows_vary=problem.varies == "rows")
    return replace(product, factors=2) if "up_weight" in workload.tensors else product


def covers(workload: Workload, device: Device) -> bool:
    first = first_product(workload)
    if not hopper_covers(first, device):
        return False
    if (
        "up_weight" in workload.present and Problem.of(first).tf32
    ):  # one sum scales the other's error past the tolerance
        return False
    # Threads read what is added, with indices of 32 bits.
    adds_matrix = "residual" in workload.present or isinstance(Problem.of(first).addend, Matrix)
    return not adds_matrix or spans_fit_int32(first)


valid = valid_for(product_of)


def default(workload: Workload, device: Device) -> dict[str, Any] | None:
    if workload.op in ROLES and is_better_in_place(workload):  # a fused op has no other strategy
        return None
    return defaults.best(product_of(workload), device, may_swap=True)


def guesses(workload: Workload, device: Device) -> list[dict[str, Any]]:
    return defaults.guesses(defaults.candidates(product_of(workload), device, may_swap=True), is_product=True)
