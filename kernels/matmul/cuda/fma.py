"""Exact float32, which tensor cores do not have: each thread multiplies a patch of the tile in its own registers.

Tiles are pipelined through shared memory as in `mma`. A patch of 8 by 8 does 64 products for each 16 floats that it
reads from there.
"""

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import Device, Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..operands import Epilogue
from ..problem import Problem, Specs
from .configs import FMA_PADDING, Tiling, fma_patch
from .jobs import add_shares, neighbours, place, store
from .tiles import load_tile, tile_shape


def fma(
    workload: Workload,
    device: Device,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
    threads: int,
    swizzle: int,
    splits: int,
) -> PrimFunc:
    problem, specs = Problem.of(workload), Specs.of(workload)
    tiling = Tiling(problem, device, rows, columns, depth, stages, threads, swizzle, splits)
    steps, (patch_rows, patch_columns) = tiling.steps, fma_patch(tiling)

    @T.prim_func
    def main(
        addend: tensor(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: tensor(specs.left),  # (m, k)
        right: tensor(specs.right),  # (k, n)
        bias: tensor(specs.bias),  # of linear: (n,)
        out: tensor(specs.out),  # (m, n)
        partials: T.Tensor(tiling.partials_shape, "float32") if splits > 1 else ABSENT,
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        epilogue = Epilogue(problem, out, addend, bias, beta, alpha)
        with T.Kernel(tiling.jobs, threads=threads) as job:
            thread = T.get_thread_binding()  # sixteen threads lie across the tile
            own_rows = Lines(patch_rows, thread // 16, threads // 16, by_depth=not problem.left.transposed)
            own_columns = Lines(patch_columns, thread % 16, 16, by_depth=problem.right.transposed)
            sums = T.alloc_local((patch_rows, patch_columns), "float32")
            left_tile = T.alloc_shared(tile_shape(problem.left, rows, depth, FMA_PADDING), "float32")
            right_tile = T.alloc_shared(tile_shape(problem.right, depth, columns, FMA_PADDING), "float32")
            row, column, share = place(tiling, job)
            if tiling.overlaps:
                T.pdl_trigger()  # lets the launch that adds the shares start early

            T.clear(sums)
            for step in T.Pipelined(steps, num_stages=stages):
                load_tile(problem.left, left, left_tile, row, (share * steps + step) * depth, FMA_PADDING)
                load_tile(problem.right, right, right_tile, (share * steps + step) * depth, column, FMA_PADDING)
                for part in T.unroll(depth // 4):  # four floats are one load from shared memory
                    own_rows.load(left_tile, 4 * part)
                    own_columns.load(right_tile, 4 * part)
                    for k in T.unroll(4):
                        for down in T.unroll(patch_rows):
                            for across in T.unroll(patch_columns):
                                sums[down, across] += own_rows[down, k] * own_columns[across, k]

            width = own_columns.width
            for down in T.unroll(patch_rows):
                for group in T.unroll(patch_columns // width):
                    for lane in neighbours(problem, width):
                        spot = row + own_rows.position(down), column + own_columns.position(group * width) + lane
                        store(tiling, epilogue, partials, *spot, share, sums[down, group * width + lane])

        if splits > 1:
            add_shares(tiling, epilogue, partials)

    return main


class Lines:
    """The rows of the left tile or the columns of the right one that a thread holds, four elements deep.

    `threads` threads take turns at the tile's lines. With `by_depth`, a line is contiguous in shared memory.
    """

    def __init__(self, count: int, thread: Expr, threads: int, by_depth: bool) -> None:
        self.count, self.thread, self.threads, self.by_depth = count, thread, threads, by_depth
        self.width = 1 if by_depth else min(count, 4)  # neighbouring lines, which one load fetches
        self.values = T.alloc_local((count, 4) if by_depth else (4, count), "float32")

    def position(self, line: Index) -> Expr:
        """Where one of the thread's lines is in the tile."""
        return (line // self.width * self.threads + self.thread) * self.width + line % self.width

    def __getitem__(self, line_and_k: tuple[Index, Index]) -> Expr:
        return self.values[line_and_k if self.by_depth else line_and_k[::-1]]

    @inline
    def load(self, tile: Buffer, start: Index) -> None:
        if self.by_depth:
            for line in T.unroll(self.count):
                for k in T.vectorized(4):
                    self.values[line, k] = tile[self.position(line), start + k]
        else:
            for k in T.unroll(4):
                for group in T.unroll(self.count // self.width):
                    for lane in T.vectorized(self.width):
                        line = group * self.width
                        self.values[k, line + lane] = tile[start + k, self.position(line) + lane]
