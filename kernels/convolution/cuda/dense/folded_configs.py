"""A convolution over few channels, such as a stem's 3, as one over many.

TMA cannot start a run at such a pixel. So each block of `stride` pixels is *folded* into the channels of one pixel,
which are padded with zeros. The weight is folded likewise, and the stride is then 1.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from autotune import Device, Workload

from ....pieces.hopper import defaults
from ....pieces.hopper.product import Product
from ....pieces.hopper.tiling import valid_for
from ....pieces.sizes import ceil_div
from ...problem import Problem, problem_of, supported
from . import im2col_configs
from .limits import LARGE

_UNIT = 16  # channels: the shortest run that wgmma can transpose


def folded_problem(problem: Problem) -> Problem:
    height, width = map(ceil_div, problem.kernel, problem.stride)
    return replace(
        problem,
        in_channels=ceil_div(problem.in_channels * math.prod(problem.stride), _UNIT) * _UNIT,
        in_size=(problem.out_size[0] + height - 1, problem.out_size[1] + width - 1),
        kernel=(height, width),
        stride=(1, 1),
        padding=(0, 0),
        weight_channels_last=True,
    )


def adds_taps(problem: Problem) -> bool:
    """Whether folding pads the kernel with zeros."""
    return any(taps % stride for taps, stride in zip(problem.kernel, problem.stride, strict=True))


def product_of(problem: Problem) -> Product:
    return im2col_configs.product_of(folded_problem(problem), joins_taps=problem.direction != "input")


def covers(workload: Workload, device: Device) -> bool:
    if device.arch != "sm_90a" or not supported(workload):
        return False
    problem = problem_of(workload)
    folded = folded_problem(problem)
    return (
        problem.in_channels % _UNIT != 0
        and problem.dilation == (1, 1)
        and im2col_configs.can_gather(folded)
        and max(problem.input.numel, folded.input.numel, folded.weight.numel) < LARGE
    )


valid = valid_for(lambda workload: product_of(problem_of(workload)))


def default(workload: Workload, device: Device) -> dict[str, Any] | None:
    return defaults.best(product_of(problem_of(workload)), device)


def guesses(workload: Workload, device: Device) -> list[dict[str, Any]]:
    return defaults.guesses(defaults.candidates(product_of(problem_of(workload)), device, may_swap=False))
