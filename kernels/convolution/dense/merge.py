"""The second launch of a split sum. It adds the partial results in a fixed order, so they never vary."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from ...sizes import ceil_div
from .limits import power_above
from .memory import load, store

_THREADS, _MOST_TEAMS, _LOADS = 256, 32, 8


@T.macro
def merge(partials: Any, splits: int, result: Any, size: int, place: Callable[[Any], Any] | None = None) -> None:
    """`place` gives an element's index in the result, if that is not its index in a partial one."""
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
            store(by_thread, thread, width, lambda lane: sums[lane])
            T.sync_threads()
            if team == 0:
                for other in T.unroll(1, teams):
                    _add(sums, load(by_thread, other * members + thread, width), width)
        if T.And(team == 0, vector < vectors):
            if place is None:
                store(result, vector, width, lambda lane: sums[lane])
            else:
                for lane in T.unroll(width):
                    result[place(vector * width + lane)] = T.cast(sums[lane], result.dtype)


@T.macro
def _add(sums: Any, values: Any, width: int) -> None:
    for lane in T.unroll(width):
        sums[lane] += values[lane]
