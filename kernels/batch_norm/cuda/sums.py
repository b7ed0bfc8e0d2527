"""What a thread holds in registers for a channel: its sums, and the parameters and coefficients that go with them."""

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import assign, row_of
from ...pieces.sums import Sums
from ...pieces.types import Expr, Index
from ..formulas import COUNT, PIVOT, SQUARES, SUM, Formulas, Forward, Values


class ChannelState:
    """One row for a thread that stays in one channel, or a row for each lane of its vectors."""

    def __init__(self, formulas: Formulas, rows: int = 1) -> None:
        self.formulas, self.rows = formulas, rows
        self.sums = GradientSums(rows) if formulas.problem.backward else Moments(rows)
        self.parameters = T.alloc_local((rows, len(formulas.parameters(0))), "float32")
        self.coefficients = T.alloc_local((rows, formulas.problem.coefficient_count), "float32")

    def fetch(self, row: Index, channel: Index) -> None:
        """Load the parameters. Call this early: the loads then wait alongside the tile's, not after the reduction."""
        assign(self.parameters, row, self.formulas.parameters(channel))

    def solve(self) -> None:
        """Turn the finished sums into coefficients."""
        assign(self.coefficients, 0, self.formulas.coefficients(self.sums[0], row_of(self.parameters, 0)))

    def apply(self, lane: Index, width: int, operands: Values) -> Values:
        """The results for one lane of a vector."""
        return self.formulas.apply(row_of(self.coefficients, lane // (width // self.rows)), operands)

    @inline
    def record(self, channel: Index) -> None:
        """Write the per-channel outputs."""
        for record in self.formulas.records(self.sums[0], row_of(self.parameters, 0)):
            value = record.value
            record.tensor[channel] = T.cast(value, record.tensor.dtype)
        if isinstance(self.formulas, Forward) and self.formulas.problem.has_affine:
            self.formulas.record_affine(channel, self.sums[0], row_of(self.parameters, 0))


class Moments(Sums):
    """The forward pass's sums, about a pivot. Each merge first moves them to a pivot near the mean."""

    fields = 4
    additive = (COUNT, SUM, SQUARES)

    @inline
    def start(self, row: Index, terms: Values) -> None:
        """The first element is the first pivot."""
        self.values[row, PIVOT] = T.Select(self.values[row, COUNT] == 0, terms[0], self.values[row, PIVOT])

    @inline
    def add(self, row: Index, terms: Values, parameters: Values) -> None:
        deviation = terms[0] - self.values[row, PIVOT]
        self.values[row, SUM] += deviation
        self.values[row, SQUARES] += deviation * deviation

    @inline
    def count(self, row: Index, added: int) -> None:
        """Apart from `add`, so that a whole vector is counted at once."""
        self.values[row, COUNT] += added

    @inline
    def recentre(self, row: Index) -> None:
        """Move the pivot to the mean so far."""
        self._move(row, self._mean(row))

    @inline
    def absorb(self, row: Index, other: Values) -> None:
        """The first set absorbed gives the pivot. A long run of these needs `recentre` between them."""
        self.start(row, [other[PIVOT]])
        step = other[PIVOT] - self.values[row, PIVOT]
        total = other[SUM] + other[COUNT] * step
        self.values[row, SQUARES] += other[SQUARES] + step * (other[SUM] + total)
        self.values[row, SUM] += total
        self.values[row, COUNT] += other[COUNT]

    @inline
    def _align_lanes(self, lanes: int) -> None:
        self._move(0, T.shfl_sync(self._mean(0), 0, lanes))

    def _mean(self, row: Index) -> Expr:
        # Any pivot gives the same sums in exact arithmetic, so a rough division will do.
        count, pivot, total, _ = self[row]
        return pivot + T.call_pure_extern("float32", "__fdividef", total, T.max(count, 1))

    @inline
    def _move(self, row: Index, pivot: Expr) -> None:
        step = self.values[row, PIVOT] - pivot
        total = self.values[row, SUM] + self.values[row, COUNT] * step
        self.values[row, SQUARES] += step * (self.values[row, SUM] + total)
        self.values[row, SUM] = total
        self.values[row, PIVOT] = pivot


class GradientSums(Sums):
    """The backward pass's sums. The mean is known by then, so they simply add."""

    @inline
    def add(self, row: Index, terms: Values, parameters: Values) -> None:
        gradient = terms[1]
        self.values[row, 0] += gradient
        self.values[row, 1] += gradient * (terms[0] - parameters[0])  # x - mean

    def start(self, row: Index, terms: Values) -> None:
        """There is no pivot to choose."""

    def count(self, row: Index, added: int) -> None:
        """There is no count to keep."""

    def recentre(self, row: Index) -> None:
        """There is no pivot to move."""
