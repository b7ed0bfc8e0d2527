"""The second launch of a product whose depth is split. It adds the shares in a fixed order, so results never vary."""

import tilelang.language as T

from ..buffers import alias, row_of
from ..sizes import WARP, ceil_div
from ..types import Buffer, Expr
from . import jobs
from .results import Epilogue, finish
from .tiling import BAND_ROWS, SLAB_ROWS, Tiling

_THREADS, _MOST_TEAMS, _LOADS = 256, 16, 8


def unfinished(partials: Buffer) -> Epilogue:
    """The first launch's epilogue, which stores the sums as they are."""
    return Epilogue([partials])


@T.macro
def add(tiling: Tiling, epilogue: Epilogue, partials: Buffer) -> None:
    """A thread adds four columns. Many shares are divided among teams, since they come with a small result."""
    splits, rows, columns = tiling.partials_shape
    teams = min(1 << (ceil_div(splits, _LOADS) - 1).bit_length(), _MOST_TEAMS)
    members, vectors, turns = _THREADS // teams, rows * (columns // 4), ceil_div(splits, teams)
    flat = alias(partials, (splits, vectors, 4), "float32")
    with T.Kernel(tiling.blocks_for(vectors, members), threads=_THREADS) as block:
        thread = T.get_thread_binding()
        team, vector = thread // members, block * members + thread % members
        loaded, totals = T.alloc_local((turns, 4), "float32"), T.alloc_local((4,), "float32")
        T.pdl_sync()  # waits for the first launch
        for turn in T.unroll(turns):
            for lane in T.vectorized(4):
                loaded[turn, lane] = flat[T.min(turn * teams + team, splits - 1), T.min(vector, vectors - 1), lane]
        for lane in T.unroll(4):
            totals[lane] = loaded[0, lane]
            for turn in T.unroll(1, turns):
                totals[lane] += T.Select(turn * teams + team < splits, loaded[turn, lane], T.float32(0))
        if teams > 1:
            by_thread = T.alloc_shared((_THREADS, 4), "float32")
            for lane in T.vectorized(4):
                by_thread[thread, lane] = totals[lane]
            T.sync_threads()
            if team == 0:
                for other in T.unroll(1, teams):
                    for lane in T.unroll(4):
                        totals[lane] += by_thread[other * members + thread, lane]
        if team == 0:
            finish(
                epilogue, 0, vector // (columns // 4), vector % (columns // 4) * 4, [[each] for each in row_of(totals)]
            )


@T.macro
def store_tail(tiling: Tiling, partials: Buffer, block: Expr, row: Expr, slab: Expr, sums: Buffer) -> None:
    """A warp's sums of a share, in the order of its registers. They start at `row`, which is the tile's `slab`."""
    first = T.get_thread_binding() % WARP * 4
    for band in T.unroll(tiling.bands):
        own = slab + band * (BAND_ROWS // SLAB_ROWS)
        if row + band * BAND_ROWS < tiling.product.rows:
            for group in T.unroll(tiling.columns // 8):
                for index in T.vectorized(4):
                    partials[block, own, group, first + index] = sums[band, group * 4 + index]


@T.macro
def add_tail(tiling: Tiling, epilogue: Epilogue, partials: Buffer) -> None:
    """A thread adds what two neighbouring lanes held of eight columns: four of those columns, in two rows."""
    tail, factors = tiling.tail(T.min, T.max), tiling.product.factors
    slabs, groups, pairs = tiling.rows // SLAB_ROWS, tiling.width // 8, WARP // 2
    items = T.min(tail.shares - 1, 1) * tail.tiles * (tiling.cluster * slabs * groups * pairs)  # none if unsplit
    with T.Kernel(tiling.blocks_for(T.max(items, 1), _THREADS), threads=_THREADS) as block:
        item = block * _THREADS + T.get_thread_binding()
        pair, group, slab = item % pairs, item // pairs % groups, item // (pairs * groups) % slabs
        owner = item // (pairs * groups * slabs)  # the block that had the tile's first share
        corner = jobs.corner(tiling, T.min(tail.first + owner // tiling.cluster, tiling.jobs - 1), owner)
        row, column = corner[0] + slab * SLAB_ROWS + pair // 2, corner[1] + group * 8 + pair % 2 * 4
        loaded, totals = T.alloc_local((8,), "float32"), T.alloc_local((8, factors), "float32")
        T.pdl_sync()  # waits for the first launch
        if item < items and row < tiling.product.rows:
            for index in T.unroll(8 * factors):
                totals[index // factors, index % factors] = 0
            for share in T.serial(tail.shares):
                holder = owner + share * tail.tiles * tiling.cluster
                for factor in T.unroll(factors):
                    for index in T.vectorized(8):
                        loaded[index] = partials[holder, slab, factor * groups + group, pair * 8 + index]
                    for index in T.unroll(8):
                        totals[index, factor] += loaded[index]
            for half in (0, 1):
                finish(epilogue, 0, row + 8 * half, column, [row_of(totals, 2 * half + each) for each in (0, 1, 4, 5)])
