"""A channel's sums in registers, and how threads combine them. The order is fixed, so results never vary."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.program import assign, at_most, row_of
from .formulas import COUNT, PIVOT, SQUARES, SUM, Values

WARP = 32


class Sums:
    """`rows` independent sets of sums; this class has the backward pass's, which simply add."""

    fields = 2
    additive: tuple[int, ...] = (0, 1)

    def __init__(self, rows: int = 1) -> None:
        self.rows = rows
        self.values = T.alloc_local((rows, self.fields), "float32")

    def __getitem__(self, row: Any) -> list[Any]:
        return row_of(self.values, row)

    @inline
    def clear(self) -> None:
        for row in T.unroll(self.rows):
            assign(self.values, row, [T.float32(0)] * self.fields)

    def start(self, row: Any, operands: Values) -> None:
        """Called before a run of `add`, with its first element."""

    def count(self, row: Any, added: int) -> None:
        """Called after `added` additions."""

    def recentre(self, row: Any) -> None:
        """Called now and then between additions."""

    def _align_lanes(self, lanes: int) -> None:
        """Make the sums of neighbouring lanes addable."""

    @inline
    def add(self, row: Any, operands: Values, parameters: Values) -> None:
        gradient = operands[1]
        self.values[row, 0] += gradient
        self.values[row, 1] += gradient * (operands[0] - parameters[0])

    @inline
    def absorb(self, row: Any, other: Values) -> None:
        for field in self.additive:
            self.values[row, field] += other[field]

    @inline
    def reduce_lanes(self, lanes: int) -> None:
        """Give each of `lanes` neighbouring lanes their total. The first lane must not be the only empty one."""
        if lanes > 1:
            self._align_lanes(lanes)
            for level in tuple(range(lanes.bit_length() - 1)):
                for field in self.additive:
                    self.values[0, field] += T.shfl_xor(self.values[0, field], 1 << level)

    @inline
    def reduce_block(self, thread: Any, threads: int, busy: Any) -> None:
        """Give every thread the block's total. Only the first `busy` threads have anything."""
        warps = -(-at_most(busy, threads) // WARP)
        self.reduce_lanes(WARP)
        if threads > WARP:
            by_warp = T.alloc_shared((warps, self.fields), "float32", scope="shared")
            if thread % WARP == 0 and thread < warps * WARP:
                assign(by_warp, thread // WARP, self[0])
            T.sync_threads()
            lanes = 1 << (warps - 1).bit_length()
            self.clear()
            if thread % lanes < warps:
                assign(self.values, 0, row_of(by_warp, thread % lanes))
            self.reduce_lanes(lanes)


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
