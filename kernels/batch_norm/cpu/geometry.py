"""How the CPU strategies cut a workload into runs. The kernels and their configs both go by this."""

from __future__ import annotations

from dataclasses import dataclass

from ...pieces.sizes import HALF_VECTOR, converts_halves
from ...pieces.types import Index
from ..problem import Problem

LONGEST_RUN = 1024
"""Elements. A run's buffers and sums then stay in the first level of cache."""


def run_length(size: int, most: int = LONGEST_RUN) -> int:
    """The longest divisor, of whole vectors if that is not much shorter."""
    divisors = [each for each in range(1, min(size, most) + 1) if size % each == 0]
    return max(divisors, key=lambda each: each * (8 if each % HALF_VECTOR == 0 else 1))


def converts_runs(problem: Problem, length: Index) -> bool:
    fits = isinstance(length, int) and HALF_VECTOR <= length <= LONGEST_RUN
    return problem.x.dtype == "float16" and fits and converts_halves()


def along_planes(problem: Problem) -> tuple[Index, Index, int, Index]:
    """The shape for `channel`: samples, channels, and a plane's runs."""
    length, is_known = problem.plane, isinstance(problem.plane, int)
    if is_known and converts_runs(problem, run_length(problem.plane)):
        length = run_length(problem.plane)
    return problem.samples, problem.channels, problem.plane // length if is_known else 1, length


@dataclass(frozen=True)
class Matrix:
    """The tensor for `rows`. A row is `fold` samples, cut into `runs` of one `length`."""

    problem: Problem
    fold: int
    length: int

    @classmethod
    def of(cls, problem: Problem, block: int) -> Matrix:
        """Narrow samples are put side by side, until a row is about `block` elements."""
        sample = problem.channels * problem.plane
        count = problem.pixels if problem.varies else problem.samples
        folds = [each for each in range(1, max(block // sample, 1) + 1) if count % each == 0]
        fold = max(folds, key=lambda each: each * (8 if each * sample % HALF_VECTOR == 0 else 1))
        return cls(problem, fold, run_length(fold * sample))

    @property
    def rows(self) -> int:
        return self.problem.samples // self.fold

    @property
    def width(self) -> int:
        return self.fold * self.problem.channels * self.problem.plane

    @property
    def runs(self) -> int:
        return self.width // self.length
