"""One plain strategy for small channels-last problems. It is there to be right, and is not built for speed."""

import math

import autotune

from ....pieces.passes import PASS_CONFIGS
from ...problem import problem_of, supported
from ..problem import layouts

_MOST_PRODUCTS = 2**22


def _covers(workload: autotune.Workload) -> bool:
    problem = problem_of(workload)
    products = problem.out.numel * math.prod(problem.weight.shape[1:])
    return supported(workload) and problem.channels_last and products <= _MOST_PRODUCTS


TEMPLATES = (
    autotune.Template(
        f"{__name__}.direct:direct",
        device="cpu",
        space={},
        covers=_covers,
        layouts=layouts,
        pass_configs=PASS_CONFIGS["cpu"] | {"tl.cpu_parallel": False},
    ),
)
