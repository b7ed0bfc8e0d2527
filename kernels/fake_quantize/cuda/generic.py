"""The kernels of the other strategies, with their sizes as parameters. One build then serves many shapes.

The knobs are not searched. They are what the code must know in advance: the width of a vector, and how vectors meet
channels.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.sizes import ceil_div
from ...pieces.types import PrimFunc
from ..signatures import any_size
from . import columns, flat, planes
from .configs import GENERIC_STEPS, GENERIC_THREADS, GENERIC_TURNS, Blocks


def elementwise(workload: Workload, width: int, straddles: bool) -> PrimFunc:
    problem, types = any_size(workload)
    steps = GENERIC_STEPS * (1 if width > 2 else 2)
    blocks = T.cast(ceil_div(problem.numel, GENERIC_THREADS * steps * width), "int32")
    grid = flat.Grid(blocks, 1, GENERIC_THREADS, steps, width)
    return flat.forward(problem, types, grid, straddles) if problem.forward else flat.backward(problem, types, grid)


def reducing(workload: Workload, width: int, group: int) -> PrimFunc:
    problem, types = any_size(workload)
    blocks = Blocks(problem, width, group, GENERIC_THREADS, GENERIC_STEPS, GENERIC_TURNS)
    return columns.backward(blocks, types) if group else planes.backward(blocks, types)
