"""Where a job lies, and where its sums go. A *job* is one tile of the result, over one share of the depth.

A product with few tiles splits its depth to fill the card. Its jobs then write `partials`, which a second launch adds.
"""

from collections.abc import Iterable

import tilelang.language as T

from ...pieces.buffers import once
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index
from ..operands import Epilogue
from ..problem import Matrix, Problem, round_up
from .configs import Tiling

_SUMMING_THREADS = 128


def place(tiling: Tiling, job: Expr) -> tuple[Index, Index, Index]:
    """A job's first row, first column and share.

    Jobs run down bands of `swizzle` clusters, so that those in flight together share more of their operands in L2.
    """
    band = tiling.swizzle * tiling.cluster
    if tiling.problem.varies == "rows":
        return _place_at_run_time(tiling, job, band)
    tile, whole, rest = job % tiling.tiles, *divmod(tiling.tiles_down, band)
    first, within = tile // (band * tiling.tiles_across) * band, tile % (band * tiling.tiles_across)
    down, across = within % band, within // band
    if rest:
        is_last = first == whole * band
        down, across = T.Select(is_last, within % rest, down), T.Select(is_last, within // rest, across)
    return (first + down) * tiling.rows, across * tiling.columns, job // tiling.tiles


def _place_at_run_time(tiling: Tiling, job: Expr, band: int) -> tuple[Index, Index, Index]:
    """The same order, where the number of tiles is not known yet."""
    tile, share = job, 0
    if tiling.splits > 1:
        share = once(T.truncdiv(job, tiling.tiles))
        tile = job - share * tiling.tiles
    first, within = tile // (band * tiling.tiles_across) * band, tile % (band * tiling.tiles_across)
    if tiling.swizzle == 1:
        return (first + within % band) * tiling.rows, within // band * tiling.columns, share
    height = T.min(band, tiling.tiles_down - first)
    across = once(T.truncdiv(within, height))
    return once(first + within - across * height) * tiling.rows, across * tiling.columns, share


def neighbours(problem: Problem, width: int) -> Iterable[Expr]:
    """A loop over neighbouring columns of the result, which is one access if every row allows that."""
    pitch = problem.addend.pitch if isinstance(problem.addend, Matrix) else 0
    return T.unroll(width) if problem.columns % width or pitch % width else T.vectorized(width)


@T.macro
def _finish(epilogue: Epilogue, row: Index, column: Index, total: Expr) -> None:
    problem = epilogue.problem
    if row < problem.rows and column < problem.columns:
        epilogue.out[row, column] = T.cast(epilogue.result(total, epilogue.addend_at(row, column)), problem.dtype)


@T.macro
def store(
    tiling: Tiling, epilogue: Epilogue, partials: Buffer, row: Index, column: Index, share: Index, total: Expr
) -> None:
    """Stores one sum: as an element of the result or, if the depth is split, as a share of one."""
    if tiling.splits == 1:
        _finish(epilogue, row, column, total)
    elif row < tiling.problem.rows and column < round_up(tiling.problem.columns, 4):
        partials[share, row, column] = total


@T.macro
def add_shares(tiling: Tiling, epilogue: Epilogue, partials: Buffer) -> None:
    """The second launch. A thread adds the shares of four columns, in a fixed order, so results never vary."""
    problem, splits = tiling.problem, tiling.splits
    vectors = ceil_div(problem.columns, 4)
    with T.Kernel(ceil_div(problem.rows * vectors, _SUMMING_THREADS), threads=_SUMMING_THREADS) as block:
        vector = block * _SUMMING_THREADS + T.get_thread_binding()
        row, column = vector // vectors, vector % vectors * 4
        shares, totals = T.alloc_local((splits, 4), "float32"), T.alloc_local((4,), "float32")
        if tiling.overlaps:
            if problem.addend is not None and row < problem.rows:
                T.prefetch_l2(epilogue.addend_at(row, column))
            T.pdl_sync()  # waits for the first launch
        if row < problem.rows:
            for share in T.unroll(splits):
                for lane in T.vectorized(4):
                    shares[share, lane] = partials[share, row, column + lane]
            for lane in T.unroll(4):
                totals[lane] = T.float32(0)
                for share in T.unroll(splits):
                    totals[lane] += shares[share, lane]
            for lane in neighbours(problem, 4):
                _finish(epilogue, row, column + lane, totals[lane])
