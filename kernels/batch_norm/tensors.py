"""A kernel's large tensors, sorted by what it does with them."""

from collections.abc import Sequence

import tilelang.language as T

from ..pieces.buffers import widened_if
from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Index
from .problem import Problem

_MOST_FOR_INT32 = 2**31 - 2**24  # the margin is for positions past the end, which are computed before they are tested


class Activations:
    """Both passes read the `operands`. The second one also reads the `residual`, and writes the `results`."""

    def __init__(self, operands: Sequence[Buffer], results: Sequence[Buffer], residual: Buffer = ABSENT) -> None:
        self.operands = [each for each in operands if each is not ABSENT]
        self.results = [each for each in results if each is not ABSENT]
        self.residual = residual


def widened(problem: Problem, index: Index) -> Index:
    """An index into them that cannot overflow."""
    if problem.generic:
        return T.cast(index, "int64")
    return widened_if(problem.x.numel >= _MOST_FOR_INT32, index)
