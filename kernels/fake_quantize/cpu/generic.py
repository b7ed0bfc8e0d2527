"""The kernels of `pieces`, with their sizes as parameters. One build then serves many shapes.

They run on one thread: TileLang cannot prove that shares of unknown length do not overlap.
"""

from autotune import Workload

from ...pieces.types import PrimFunc
from ..signatures import any_size
from .pieces import kernel_for

_PIECE = 256


def generic(workload: Workload) -> PrimFunc:
    problem, types = any_size(workload)
    return kernel_for(problem, types, _PIECE, tasks=0)
