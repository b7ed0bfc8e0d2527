"""How a team's threads combine what each has found. The order is fixed, so results never vary."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tilelang.language as T

from ...pieces.sizes import WARP
from ...pieces.types import Buffer, Expr, Index
from ..c_math import exp, greater, minus
from ..row import store, when
from .teams import Teams

Merge = Callable[[Buffer, int], None]
"""Gives each of so many neighbouring lanes the combination of their values."""


def _butterfly(values: Buffer, fields: Sequence[int], lanes: int, combine: Callable[[Expr, Expr], Expr]) -> None:
    for level in range(lanes.bit_length() - 1):
        for field in fields:
            store(values, [field], combine(values[field], T.shfl_xor(values[field], 1 << level)))


def add_lanes(values: Buffer, lanes: int) -> None:
    _butterfly(values, range(int(values.shape[0])), lanes, lambda a, b: a + b)


def add_exponentials(values: Buffer, lanes: int) -> None:
    """The values are a maximum, and a sum of exponentials that were taken from it."""
    if lanes > 1:
        own = T.bind(values[0])
        _butterfly(values, [0], lanes, greater)
        store(values, [1], values[1] * exp(minus(own, values[0])))
        _butterfly(values, [1], lanes, lambda a, b: a + b)


def started(start: Sequence[Expr]) -> Buffer:
    values = T.alloc_local((len(start),), "float32")
    _set(values, start)
    return values


def _set(values: Buffer, given: Sequence[Expr]) -> None:
    for field, value in enumerate(given):
        store(values, [field], value)


def _gather(values: Buffer, start: Sequence[Expr], merge: Merge, count: int, part: Callable[[Expr, int], Expr]) -> None:
    """Every warp merges the same `count` parts, at most a warp's worth."""
    lanes = 1 << (count - 1).bit_length()
    index = T.get_thread_binding() % lanes
    _set(values, start)
    with when(count == lanes or index < count):
        _set(values, [part(index, field) for field in range(len(start))])
    merge(values, lanes)


def over_block(values: Buffer, start: Sequence[Expr], merge: Merge, lanes: int, threads: int, turn: Index = 0) -> None:
    """Among each `lanes` threads. `start` is the values that stand for nothing."""
    merge(values, min(lanes, WARP))
    if lanes > WARP:
        # A warp may be one turn ahead of another, so turns alternate between two copies.
        thread, warps = T.get_thread_binding(), lanes // WARP
        by_warp = T.alloc_shared((2, threads // WARP, len(start)), "float32", scope="shared")
        with when(thread % WARP == 0):
            for field in range(len(start)):
                store(by_warp, [turn % 2, thread // WARP, field], values[field])
        T.evaluate(T.sync_threads())
        first = thread // lanes * warps
        _gather(values, start, merge, warps, lambda index, field: by_warp[turn % 2, first + index, field])


class Cluster:
    """Blocks that share a row. Each writes its values into the shared memory of all."""

    def __init__(self, teams: Teams, rank: Expr) -> None:
        self.blocks, self.rank, self.has_met = teams.blocks, rank, False
        T.evaluate(T.cluster_arrive_relaxed())

    def merge(self, values: Buffer, start: Sequence[Expr], merge: Merge) -> None:
        thread = T.get_thread_binding()
        by_block = T.alloc_shared((self.blocks, len(start)), "float32", scope="shared")
        if not self.has_met:  # a block's memory exists only once that block has started
            T.evaluate(T.cluster_wait())
            self.has_met = True
        with when(thread < self.blocks):
            for field in range(len(start)):
                place = T.access_ptr(by_block[self.rank, field], "w")
                T.evaluate(T.call_extern("void", "rowwise_send", place, thread, values[field]))
        fence()
        T.evaluate(T.cluster_sync())
        fence()
        _gather(values, start, merge, self.blocks, lambda index, field: by_block[index, field])


def fence() -> None:
    T.evaluate(T.call_extern("void", "rowwise_fence"))
