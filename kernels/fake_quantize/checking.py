"""The data that the kernels are checked on, and how close they must come."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .problem import Problem, gradient_of

_RTOL = {"float64": 1e-4, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
_SUM_NOISE = 4e-6  # of a float32 sum, for each unit of the root of its terms' squares


def sums_tolerance(workload: Any, quant_min: int, quant_max: int) -> dict[str, tuple[float, float]]:
    """The input's gradient is exact. The others are sums that may cancel, and PyTorch adds in another order."""
    problem = Problem.of(workload)
    noise = _SUM_NOISE * (problem.outer * problem.inner) ** 0.5
    largest_term = {"scale": max(quant_max - quant_min, 1), "zero_point": 1}
    return {"grad_input": (0, 0)} | {
        f"grad_{name}": (_RTOL[gradient_of(workload[name]).dtype], noise * term) for name, term in largest_term.items()
    }


def _case(
    exact_ties: bool, input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int, axis: int = 0
) -> dict[str, Any]:
    """About a tenth of the elements clamp at each end, and a quarter of them lie halfway between two levels.

    With a power of two as the scale those are exact ties. Otherwise they show a product that is rounded differently.
    """
    numbers = not isinstance(scale, Tensor)
    draw = partial(torch.rand, 1 if numbers else scale.numel(), device=input.device)
    scales = (-2 - 4 * draw()).floor().exp2() if exact_ties else 0.02 + 0.2 * draw()
    zeros = quant_min + (quant_max - quant_min) * draw()
    if numbers or not zero_point.is_floating_point():
        zeros = zeros.round()
    elif exact_ties:
        zeros = (2 * zeros).round() / 2
    by_channel = [-1 if each == axis else 1 for each in range(input.ndim)]
    levels = input.float() * (0.4 * (quant_max - quant_min) + 1) + (quant_min + quant_max) / 2
    levels = torch.where(torch.rand_like(levels) < 0.25, levels.floor() + 0.5, levels)
    limit = torch.finfo(input.dtype).max
    values = levels.sub_(zeros.round().view(by_channel)).mul_(scales.view(by_channel)).clamp_(-limit, limit)
    if numbers:
        return {"input": values, "scale": float(scales), "zero_point": int(zeros)}
    return {"input": values, "scale": scales, "zero_point": zeros}


def _gradient_case(
    exact_ties: bool, input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, axis: int = 0
) -> dict[str, Any]:
    return _case(exact_ties, input, scale, zero_point, quant_min, quant_max, axis) | {"grad_factor": 0.75}


def random_mask(mask: Tensor) -> None:
    mask.random_(256)


INPUTS = {"typical": partial(_case, False), "ties": partial(_case, True)}
GRADIENT_INPUTS = {"typical": partial(_gradient_case, False), "ties": partial(_gradient_case, True)}
