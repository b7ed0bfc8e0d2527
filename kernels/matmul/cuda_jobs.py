"""What the CUDA strategies share: the order of their jobs, and the sum of a split product's shares."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.program import Buffers
from ..sizes import ceil_div
from .cuda_tiling import Tiling
from .operands import Epilogue, product_program
from .problem import Matrix, round_up

_SUMMING_THREADS = 128


def place(tiling: Tiling, job: Any) -> tuple[Any, Any, Any]:
    """A job's first row, first column and share.

    Jobs run down bands of `swizzle` clusters, so that those in flight together share more of their operands in L2.
    """
    band = tiling.swizzle * tiling.cluster
    tile, whole, rest = job % tiling.tiles, *divmod(tiling.tiles_down, band)
    first, within = tile // (band * tiling.tiles_across) * band, tile % (band * tiling.tiles_across)
    down, across = within % band, within // band
    if rest:
        is_last = first == whole * band
        down, across = T.Select(is_last, within % rest, down), T.Select(is_last, within // rest, across)
    return (first + down) * tiling.rows, across * tiling.columns, job // tiling.tiles


class Results(Epilogue):
    """Stores sums: as elements of the result or, if the depth is split, as shares of them."""

    def __init__(self, tiling: Tiling, buffers: Buffers) -> None:
        super().__init__(tiling.problem, buffers)
        self.tiling = tiling

    def lanes(self, width: int) -> Any:
        """A loop over neighbouring columns, which is one access if every row allows that."""
        problem = self.problem
        pitch = problem.addend.pitch if isinstance(problem.addend, Matrix) else 0
        return T.unroll(width) if problem.columns % width or pitch % width else T.vectorized(width)

    @inline
    def finish(self, row: Any, column: Any, total: Any) -> None:
        if row < self.problem.rows and column < self.problem.columns:
            self.out[row, column] = T.cast(self.result(total, self.addend(row, column)), self.problem.dtype)

    @inline
    def store(self, row: Any, column: Any, share: Any, total: Any) -> None:
        if self.tiling.splits == 1:
            self.finish(row, column, total)
        elif row < self.problem.rows and column < round_up(self.problem.columns, 4):
            self.buffers["partials"][share, row, column] = total


@T.macro
def _add_shares(results: Results, overlaps: bool) -> None:
    """In a fixed order, so that results never vary."""
    problem, splits = results.problem, results.tiling.splits
    vectors = ceil_div(problem.columns, 4)
    with T.Kernel(ceil_div(problem.rows * vectors, _SUMMING_THREADS), threads=_SUMMING_THREADS) as block:
        vector = block * _SUMMING_THREADS + T.get_thread_binding()
        row, column = vector // vectors, vector % vectors * 4
        shares, totals = T.alloc_local((splits, 4), "float32"), T.alloc_local((4,), "float32")
        if overlaps:
            if problem.addend is not None and row < problem.rows:
                T.prefetch_l2(results.addend(row, column))
            T.pdl_sync()
        if row < problem.rows:
            for share in T.unroll(splits):
                for lane in T.vectorized(4):
                    shares[share, lane] = results.buffers["partials"][share, row, column + lane]
            for lane in T.unroll(4):
                totals[lane] = T.float32(0)
                for share in T.unroll(splits):
                    totals[lane] += shares[share, lane]
            for lane in results.lanes(4):
                results.finish(row, column + lane, totals[lane])


def tiled_program(workload: Any, tiling: Tiling, launch: Callable[[Tiling, Results], None]) -> Any:
    problem, scratch = tiling.problem, {}
    if tiling.splits > 1:
        scratch["partials"] = TensorSpec((tiling.splits, problem.rows, round_up(problem.columns, 4)), "float32")

    def body(buffers: Buffers) -> None:
        results = Results(tiling, buffers)
        launch(tiling, results)
        if tiling.splits > 1:
            _add_shares(results, overlaps(tiling))

    return product_program(workload, scratch, body)


def overlaps(tiling: Tiling) -> bool:
    """Whether the launch that adds the shares can start while they are still being computed, and wait on the card."""
    return tiling.splits > 1 and tiling.device.arch == "sm_90a"
