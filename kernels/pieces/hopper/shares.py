"""The second launch of a product whose depth is split. It adds the shares in a fixed order, so results never vary."""

import tilelang.language as T

from ..buffers import alias, row_of
from ..sizes import ceil_div
from ..types import Buffer
from .results import Epilogue, finish
from .tiling import Tiling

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
