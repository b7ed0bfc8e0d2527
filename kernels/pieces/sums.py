"""Sums in CUDA registers, and how threads combine them. The order is fixed, so results never vary."""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.language.meta import inline

from .buffers import assign, at_most, row_of
from .sizes import WARP, ceil_div
from .types import Expr, Index


class Sums:
    """`rows` independent sets of sums, which simply add."""

    fields = 2
    additive: tuple[int, ...] = (0, 1)

    def __init__(self, rows: int = 1) -> None:
        self.rows = rows
        self.values = T.alloc_local((rows, self.fields), "float32")

    def __getitem__(self, row: Index) -> list[Expr]:
        return row_of(self.values, row)

    @inline
    def clear(self) -> None:
        for row in T.unroll(self.rows):
            assign(self.values, row, [T.float32(0)] * self.fields)

    def _align_lanes(self, lanes: int) -> None:
        """Make the sums of neighbouring lanes addable."""

    @inline
    def absorb(self, row: Index, other: Sequence[Expr]) -> None:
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
    def reduce_block(self, thread: Expr, threads: int, busy: Index) -> None:
        """Give every thread the block's total. Only the first `busy` threads have anything."""
        warps = ceil_div(at_most(busy, threads), WARP)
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
