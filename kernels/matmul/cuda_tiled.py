"""The strategies for any card and any size: a block per job, with its operands pipelined through shared memory.

`mma` multiplies on tensor cores. `fma` is for exact float32, which they do not have.
"""

import math
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from .cuda_geometry import FMA_PADDING, fma_patch
from .cuda_jobs import Results, overlaps, place, tiled_program
from .cuda_tf32 import Warps
from .cuda_tiling import Tiling
from .operands import oriented, runs_of
from .problem import VECTOR_BYTES, Matrix


class TensorCores:
    padding = 0

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.sums = T.alloc_fragment((tiling.rows, tiling.columns), "float32")

    @inline
    def multiply(self, left: Any, right: Any) -> None:
        T.gemm(left, right, self.sums, self.tiling.problem.left.transposed, self.tiling.problem.right.transposed)

    @inline
    def store(self, results: Results, row: Any, column: Any, share: Any) -> None:
        for down, across in T.Parallel(self.tiling.rows, self.tiling.columns):
            results.store(row + down, column + across, share, self.sums[down, across])


class RoundingTensorCores(TensorCores):
    def multiply(self, left: Any, right: Any) -> None:
        warps = Warps(self.tiling, self.sums)
        warps.arrange(left, right)
        warps.multiply(left, right)


class Lines:
    """The rows of the left operand or the columns of the right one that a thread holds, four steps deep."""

    def __init__(self, count: int, thread: Any, threads: int, by_depth: bool) -> None:
        self.count, self.thread, self.threads, self.by_depth = count, thread, threads, by_depth
        self.width = 1 if by_depth else min(count, 4)  # neighbouring lines, which one load fetches
        self.values = T.alloc_local((count, 4) if by_depth else (4, count), "float32")

    def position(self, line: Any) -> Any:
        return (line // self.width * self.threads + self.thread) * self.width + line % self.width

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        return self.values[index if self.by_depth else index[::-1]]

    @inline
    def load(self, tile: Any, start: Any) -> None:
        if self.by_depth:
            for line in T.unroll(self.count):
                for step in T.vectorized(4):
                    self.values[line, step] = tile[self.position(line), start + step]
        else:
            for step in T.unroll(4):
                for group in T.unroll(self.count // self.width):
                    for lane in T.vectorized(self.width):
                        line = group * self.width
                        self.values[step, line + lane] = tile[start + step, self.position(line) + lane]


class Registers:
    padding = FMA_PADDING

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, thread, (down, across) = tiling, T.get_thread_binding(), fma_patch(tiling)
        self.rows = Lines(down, thread // 16, tiling.threads // 16, not tiling.problem.left.transposed)
        self.columns = Lines(across, thread % 16, 16, tiling.problem.right.transposed)
        self.sums = T.alloc_local((down, across), "float32")

    @inline
    def multiply(self, left: Any, right: Any) -> None:
        for part in T.unroll(self.tiling.depth // 4):
            self.rows.load(left, 4 * part)
            self.columns.load(right, 4 * part)
            for step in T.unroll(4):
                for down in T.unroll(self.rows.count):
                    for across in T.unroll(self.columns.count):
                        self.sums[down, across] += self.rows[down, step] * self.columns[across, step]

    @inline
    def store(self, results: Results, row: Any, column: Any, share: Any) -> None:
        width = self.columns.width
        for down in T.unroll(self.rows.count):
            for group in T.unroll(self.columns.count // width):
                for lane in results.lanes(width):
                    spot = row + self.rows.position(down), column + self.columns.position(group * width) + lane
                    results.store(*spot, share, self.sums[down, group * width + lane])


class Tile:
    """One step of an operand in shared memory. What lies outside the matrix reads as zero."""

    def __init__(self, matrix: Matrix, results: Results, down: int, across: int, padding: int) -> None:
        self.matrix, self.source = matrix, runs_of(matrix, results.buffers)
        self.height, self.width = oriented(matrix, down, across)
        self.buffer = T.alloc_shared((self.height, self.width + padding), results.problem.dtype)
        # TileLang would let a vector straddle the end of a run, and then fail to guard it.
        self.vector = 1 if matrix.width % math.gcd(matrix.pitch, VECTOR_BYTES // results.problem.itemsize) else None

    @inline
    def load(self, down: Any, across: Any) -> None:
        run, start = oriented(self.matrix, down, across)
        source = self.source[run : run + self.height, start : start + self.width]
        T.copy(source, self.buffer[:, : self.width], coalesced_width=self.vector, disable_tma=True)


@T.macro
def _launch(kind: Any, tiling: Tiling, results: Results) -> None:
    with T.Kernel(tiling.jobs, threads=tiling.threads) as job:
        core = kind(tiling)
        left = Tile(tiling.problem.left, results, tiling.rows, tiling.depth, core.padding)
        right = Tile(tiling.problem.right, results, tiling.depth, tiling.columns, core.padding)
        row, column, share = place(tiling, job)
        if overlaps(tiling):
            T.pdl_trigger()
        T.clear(core.sums)
        for step in T.Pipelined(tiling.steps, num_stages=tiling.stages):
            left.load(row, (share * tiling.steps + step) * tiling.depth)
            right.load((share * tiling.steps + step) * tiling.depth, column)
            core.multiply(left.buffer, right.buffer)
        core.store(results, row, column, share)


def mma(workload: Any, **facts: Any) -> Any:
    tiling = Tiling.of(workload, **facts)
    kind = RoundingTensorCores if tiling.problem.itemsize == 4 else TensorCores
    return tiled_program(workload, tiling, partial(_launch, kind))


def fma(workload: Any, **facts: Any) -> Any:
    return tiled_program(workload, Tiling.of(workload, **facts), partial(_launch, Registers))
