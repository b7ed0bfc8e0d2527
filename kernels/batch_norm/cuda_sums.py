"""A channel's sums in registers, for each pass."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.sums import Sums
from .formulas import COUNT, PIVOT, SQUARES, SUM, Values


class GradientSums(Sums):
    """The backward pass's sums. They need none of the care that the forward pass's do."""

    def start(self, row: Any, operands: Values) -> None:
        """Called before a run of `add`, with its first element."""

    def count(self, row: Any, added: int) -> None:
        """Called after `added` additions."""

    def recentre(self, row: Any) -> None:
        """Called now and then between additions."""

    @inline
    def add(self, row: Any, operands: Values, parameters: Values) -> None:
        gradient = operands[1]
        self.values[row, 0] += gradient
        self.values[row, 1] += gradient * (operands[0] - parameters[0])


class Moments(Sums):
    """The forward pass's sums. Each merge first moves them to a pivot near the mean."""

    fields = 4
    additive = (COUNT, SUM, SQUARES)

    @inline
    def start(self, row: Any, operands: Values) -> None:
        self.values[row, PIVOT] = T.Select(self.values[row, COUNT] == 0, operands[0], self.values[row, PIVOT])

    @inline
    def add(self, row: Any, operands: Values, parameters: Values) -> None:
        deviation = operands[0] - self.values[row, PIVOT]
        self.values[row, SUM] += deviation
        self.values[row, SQUARES] += deviation * deviation

    @inline
    def count(self, row: Any, added: int) -> None:
        self.values[row, COUNT] += added

    def _mean(self, row: Any) -> Any:
        # Any pivot gives the same sums in exact arithmetic, so a rough division will do.
        count, pivot, total, _ = self[row]
        return pivot + T.call_pure_extern("float32", "__fdividef", total, T.max(count, 1))

    @inline
    def _move(self, row: Any, pivot: Any) -> None:
        step = self.values[row, PIVOT] - pivot
        total = self.values[row, SUM] + self.values[row, COUNT] * step
        self.values[row, SQUARES] += step * (self.values[row, SUM] + total)
        self.values[row, SUM] = total
        self.values[row, PIVOT] = pivot

    @inline
    def recentre(self, row: Any) -> None:
        self._move(row, self._mean(row))

    @inline
    def _align_lanes(self, lanes: int) -> None:
        self._move(0, T.shfl_sync(self._mean(0), 0, lanes))

    @inline
    def absorb(self, row: Any, other: Values) -> None:
        """The first set absorbed gives the pivot. A long run of these needs `recentre` between them."""
        self.start(row, [other[PIVOT]])
        step = other[PIVOT] - self.values[row, PIVOT]
        total = other[SUM] + other[COUNT] * step
        self.values[row, SQUARES] += other[SQUARES] + step * (other[SUM] + total)
        self.values[row, SUM] += total
        self.values[row, COUNT] += other[COUNT]
