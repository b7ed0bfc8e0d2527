"""The data that the tuner checks on, its tolerance, and what a convolution costs."""

from __future__ import annotations

import math

from torch import Tensor

from autotune import Workload

from ..sizes import TF32_TOLERANCE
from .problem import problem_of


def tolerance(workload: Workload) -> tuple[float, float, float] | None:
    return TF32_TOLERANCE if problem_of(workload).tf32 else None


def small_gradient(grad_out: Tensor) -> dict[str, Tensor]:
    """A weight's gradient sums over every pixel of the batch, and terms of one sign would overflow float16."""
    pixels = grad_out.numel() // grad_out.shape[1]
    return {"grad_out": grad_out * min(1, 2**13 / max(pixels, 1))}


def cost(workload: Workload) -> tuple[int, int, int]:
    """Each of the three ops moves an input, an output and a weight, and does the same multiplications."""
    problem = problem_of(workload)
    size = sum(spec.nbytes for name, spec in problem.tensors.items() if name != "bias")
    outputs = problem.batch * problem.out_channels * math.prod(problem.out_size)
    return size, 2 * outputs * (problem.in_channels // problem.groups) * math.prod(problem.kernel), size
