"""Sums a batch norm's statistics in the main loop's epilogue, from the slabs that are on their way to memory.

Reading a slab back gives the values as they were rounded, and turns it: a lane then has whole columns, one or two of
each slab, and needs no shuffle. With a `StripTiling` a block keeps its columns from job to job, so the sums stay in
registers until its end.
"""

from collections.abc import Callable

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ....batch_norm.cuda.sums import Moments
from ....batch_norm.formulas import COUNT, PIVOT, SQUARES, SUM
from ....pieces.buffers import row_of, zeros
from ....pieces.hopper.product import STEP_BYTES
from ....pieces.hopper.results import slab_length
from ....pieces.hopper.tiling import SLAB_ROWS, Tiling
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer, Expr, Index
from ....pieces.vectors import Vectors

_BARRIER = 3  # the loop has the lower ones


class MomentTally:
    """It leaves the moments of each block that has a channel in `moments`, which is (channels, shares, fields)."""

    def __init__(self, tiling: Tiling, result: Buffer, spec: TensorSpec, moments: Buffer) -> None:
        self.tiling, self.moments = tiling, moments
        self.length = slab_length(tiling, spec.dtype)
        self.per_lane, self.per_word = self.length // WARP, 4 // spec.itemsize  # columns
        self.words = Vectors(result, spec, self.per_word)

    def start(self) -> None:
        self.sums = Moments(self.tiling.width // WARP)
        self.sums.clear()
        self.count = zeros(1, "int32")  # of rows. Each column's own would take a register

    @inline
    def add(self, word_at: Callable[[Index, Expr], Expr], first_row: Index, slab: Index) -> None:
        rows, first = self.tiling.product.rows, T.get_thread_binding() % WARP * self.per_lane
        present = T.min(rows - first_row, SLAB_ROWS) if rows % SLAB_ROWS else SLAB_ROWS
        if first_row < rows if rows % (self.tiling.rows * self.tiling.cluster_shape[0]) else True:
            held = self.words.registers(SLAB_ROWS)
            for row in T.unroll(SLAB_ROWS):
                held[row, 0] = T.reinterpret(word_at(row, first // self.per_word), held.dtype)
            for index in T.unroll(self.per_lane):
                values = [self.words.element(held, row, (first + index) % self.per_word) for row in range(SLAB_ROWS)]
                self._add_column(slab * self.per_lane + index, values, present)
            # The mean of half of the rows is as good a pivot as that of all, so it moves only when they have doubled.
            count = self.count[0] + present
            if count & (count - 1) == 0:
                for index in T.unroll(self.per_lane):
                    self._recentre(slab * self.per_lane + index, count)
            if slab == self.tiling.width // self.length - 1:
                self.count[0] = count

    @inline
    def _add_column(self, column: Index, values: list[Expr], present: Index) -> None:
        """A slab is summed on its own, so that few roundings are of the size of the whole sum."""
        sums, part = self.sums.values, zeros(3, "float32")  # a deviation, and the slab's two sums
        sums[column, PIVOT] = T.Select(self.count[0] == 0, values[0], sums[column, PIVOT])
        for row, value in enumerate(values):
            part[0] = T.Select(row < present, value - sums[column, PIVOT], T.float32(0))
            part[1] += part[0]
            part[2] += part[0] * part[0]
        sums[column, SUM] += part[1]
        sums[column, SQUARES] += part[2]

    @inline
    def _recentre(self, column: Index, count: Expr) -> None:
        self.sums.values[column, COUNT] = T.cast(count, "float32")
        self.sums.recentre(column)

    @inline
    def finish(self, row: Index, column: Index, warp: Expr, ring: Buffer) -> None:
        """The warps put their sums in a table, and a thread merges those of each column."""
        tiling, thread, fields = self.tiling, T.get_thread_binding(), Moments.fields
        threads, total = tiling.warps * WARP, Moments()
        table = T.view(ring, (tiling.stages * STEP_BYTES // (4 * fields), tiling.width, fields), "float32")
        T.sync_threads(_BARRIER, threads)
        for own in T.unroll(self.sums.rows):
            self._recentre(own, self.count[0])
            within = own // self.per_lane * self.length + thread % WARP * self.per_lane + own % self.per_lane
            for field in T.vectorized(fields):
                table[warp, within, field] = self.sums.values[own, field]
        T.sync_threads(_BARRIER, threads)
        other = T.alloc_local((fields,), "float32")
        for turn in T.unroll(ceil_div(tiling.width, threads)):
            within = turn * threads + thread
            if T.And(within < tiling.width, column + within < tiling.product.columns):
                total.clear()
                for source in T.unroll(tiling.warps):
                    for field in T.vectorized(fields):
                        other[field] = table[source, within, field]
                    total.absorb(0, row_of(other))
                total.recentre(0)
                for field in T.vectorized(fields):
                    self.moments[column + within, row // tiling.rows, field] = total.values[0, field]
