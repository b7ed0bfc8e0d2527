"""A kernel's large tensors, sorted by what it does with them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import tilelang.language as T

from ..pieces.buffers import bounded, widened_if
from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Index
from .problem import MOST_VARYING, Problem

_MOST_FOR_INT32 = 2**31 - 2**24  # the margin is for positions past the end, which are computed before they are tested


class Activations:
    """Both passes read the `operands`. The second one also reads the `residual`, and writes the `results`."""

    def __init__(self, operands: Sequence[Buffer], results: Sequence[Buffer], residual: Buffer = ABSENT) -> None:
        self.operands = [each for each in operands if each is not ABSENT]
        self.results = [each for each in results if each is not ABSENT]
        self.residual = residual


def with_bounds(problem: Problem) -> Problem:
    """For the body of a CUDA kernel, where a division in 64 bits is slow."""
    if not problem.varies:
        return problem
    batch, *others = problem.x.shape
    return replace(problem, bounded_batch=bounded(batch, MOST_VARYING // math.prod(others)))


def widened(problem: Problem, index: Index) -> Index:
    """An index into them that cannot overflow."""
    if problem.varies:  # a batch that is too large for 32 bits does not
        return index
    if problem.generic:
        return T.cast(index, "int64")
    return widened_if(problem.x.numel >= _MOST_FOR_INT32, index)
