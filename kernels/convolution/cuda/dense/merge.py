"""The second launch of a split sum. It adds the partial results in a fixed order, so they never vary."""

import math

import tilelang.language as T

from ....pieces.sizes import ceil_div
from ....pieces.types import Buffer, Expr
from ...geometry import Pair
from .limits import power_above
from .memory import elements, load, store

_THREADS, _MOST_TEAMS, _LOADS = 256, 32, 8


@T.macro
def merge(partials: Buffer, splits: int, result: Buffer, size: int, transposed: Pair | None = None) -> None:
    """If `transposed` is given, a partial result is a run of matrices of that shape, and `result` of their transposes.

    Many splits are shared among teams of threads, since a small result would otherwise leave most of the card idle.
    """
    width, teams = math.gcd(size, 4), min(power_above(ceil_div(splits, _LOADS)), _MOST_TEAMS)
    members, vectors = _THREADS // teams, size // width
    with T.Kernel(ceil_div(vectors, members), threads=_THREADS) as block:
        thread = T.get_thread_binding()
        team, vector = thread // members, block * members + thread % members
        sums = T.alloc_local((width,), "float32")
        for lane in T.unroll(width):
            sums[lane] = 0
        for turn in T.unroll(ceil_div(splits, teams)):
            if T.And(vector < vectors, turn * teams + team < splits):
                _add(sums, load(partials, (turn * teams + team) * vectors + vector, width), width)
        if teams > 1:
            by_thread = T.alloc_shared((_THREADS * width,), "float32")
            store(by_thread, thread, width, elements(sums))
            T.sync_threads()
            if team == 0:
                for other in T.unroll(1, teams):
                    _add(sums, load(by_thread, other * members + thread, width), width)
        if T.And(team == 0, vector < vectors):
            if transposed is None:
                store(result, vector, width, elements(sums))
            else:
                for lane in T.unroll(width):
                    result[_transposed(vector * width + lane, *transposed)] = T.cast(sums[lane], result.dtype)


def _transposed(index: Expr, rows: int, columns: int) -> Expr:
    return (index // (rows * columns) * columns + index % columns) * rows + index // columns % rows


@T.macro
def _add(sums: Buffer, values: Buffer, width: int) -> None:
    for lane in T.unroll(width):
        sums[lane] += values[lane]
