"""Sums over all rows. Each is left in parts by one launch, and finished by another, so its order is fixed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import tilelang.language as T

from ...pieces.buffers import alias
from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import Buffer, Expr, Index
from ..row import store, when
from .merging import add_lanes, over_block, started
from .teams import Teams
from .tile import Place, Places, Tile

TOTAL_BLOCKS = 128
_THREADS = 1024
_IN_FLIGHT = 8  # loads of a thread


class ColumnSums:
    """A block's part of the parameters' gradients: in registers if the rows are, and else in `partials`."""

    def __init__(self, teams: Teams, tensors: Sequence[Buffer], partials: Buffer, block: Expr) -> None:
        self.teams, self.names, self.partials, self.block = teams, [each.name for each in tensors], partials, block
        self.held = None
        if teams.tiles == 1:
            self.held = T.alloc_local((len(tensors), teams.steps, teams.vector), "float32")
            with T.unroll(len(tensors)) as index, T.unroll(teams.steps) as step, T.unroll(teams.vector) as lane:
                store(self.held, [index, step, lane], T.float32(0))

    def add(self, tensor: Buffer, turn: Index, step: Expr, place: Place, floats: Buffer) -> None:
        index, vector = self.names.index(tensor.name), self.teams.vector
        if self.held is not None:
            with T.unroll(vector) as lane:
                store(self.held, [index, step, lane], self.held[index, step, lane] + floats[lane])
            return
        first = index * self.teams.problem.width + place.column
        with when(turn > 0), T.vectorized(vector) as lane:
            store(floats, [lane], floats[lane] + self.partials[self.block, first + lane])
        with T.vectorized(vector) as lane:
            store(self.partials, [self.block, first + lane], floats[lane])

    def publish(self, tile: Tile, places: Places) -> None:
        """The block's teams add theirs up in shared memory."""
        teams, thread, width = self.teams, T.get_thread_binding(), self.teams.problem.width
        if self.held is None:
            return
        by_team = T.alloc_shared((teams.per_block, width), "float32") if teams.per_block > 1 else None
        for index in range(len(self.names)):
            target, row, first = (
                (self.partials, self.block, index * width) if by_team is None else (by_team, thread // teams.lanes, 0)
            )
            for step, place in tile.each_step(places):
                with T.vectorized(teams.vector) as lane:
                    store(target, [row, first + place.column + lane], self.held[index, step, lane])
            if by_team is not None:
                T.evaluate(T.sync_threads())
                with (
                    T.serial(ceil_div(width, teams.threads)) as turn,
                    when((column := turn * teams.threads + thread) < width),
                ):
                    total = started([T.float32(0)])
                    with T.serial(teams.per_block) as team:
                        store(total, [0], total[0] + by_team[team, column])
                    store(self.partials, [self.block, index * width + column], total[0])
                T.evaluate(T.sync_threads())


@contextmanager
def _later_launch(blocks: int, overlaps: bool) -> Iterator[Expr]:
    """If it overlaps, its blocks are placed while the launch before it ends."""
    with T.Kernel(blocks, threads=_THREADS) as block:
        if overlaps:
            T.evaluate(T.pdl_sync())
        yield block


def _strided_sums(values: Sequence[Callable[[Expr], Expr]], first: Expr, stride: int, count: Index) -> Buffer:
    """Of each value at `first`, `first + stride` and so on. The loads of a batch wait together."""
    totals, batch = started([T.float32(0)] * len(values)), T.alloc_local((len(values), _IN_FLIGHT), "float32")
    with T.serial(ceil_div(count, stride * _IN_FLIGHT)) as turn:
        with T.unroll(_IN_FLIGHT) as step:
            place = first + (turn * _IN_FLIGHT + step) * stride
            for index, value in enumerate(values):
                store(batch, [index, step], T.if_then_else(place < count, value(place), T.float32(0)))
        with T.unroll(_IN_FLIGHT) as step:
            for index in range(len(values)):
                store(totals, [index], totals[index] + batch[index, step])
    return totals


def finish_columns(partials: Buffer, parts: Expr, tensors: Sequence[Buffer], overlaps: bool) -> None:
    """A block takes a warp's width of columns, and its warps share the parts."""
    width, warps = int(tensors[0].shape[0]), _THREADS // WARP
    with _later_launch(ceil_div(width, WARP), overlaps) as block:
        thread = T.get_thread_binding()
        warp, lane = thread // WARP, thread % WARP
        column = T.min(block * WARP + lane, width - 1)
        values = [lambda part, index=index: partials[part, index * width + column] for index in range(len(tensors))]
        totals = _strided_sums(values, warp, warps, parts)
        # Turned over, a warp has all the sums of one column. The odd pitch keeps the banks apart.
        turned = T.alloc_shared((len(tensors), warps, WARP + 1), "float32", scope="shared")
        for index in range(len(tensors)):
            store(turned, [index, warp, lane], totals[index])
        T.evaluate(T.sync_threads())
        for index in range(len(tensors)):
            store(totals, [index], turned[index, lane, warp])
        add_lanes(totals, WARP)
        with when(T.And(lane == 0, block * WARP + warp < width)):
            for index, tensor in enumerate(tensors):
                store(tensor, [block * WARP + warp], T.cast(totals[index], tensor.dtype))


def finish_total(
    tensors: Sequence[Buffer], partials: Buffer | None, results: Callable[..., Mapping[Buffer, Expr]], overlaps: bool
) -> None:
    """With `partials`, many blocks first shorten the tensors."""
    count: Index = tensors[0].shape[0] * tensors[0].shape[1]
    values = [alias(each, [count], "float32").__getitem__ for each in tensors]
    start = [T.float32(0)] * len(tensors)
    if partials is not None:
        with _later_launch(TOTAL_BLOCKS, overlaps) as block:
            thread = T.get_thread_binding()
            totals = _strided_sums(values, block * _THREADS + thread, TOTAL_BLOCKS * _THREADS, count)
            over_block(totals, start, add_lanes, _THREADS, _THREADS)
            with when(thread == 0):
                for index in range(len(tensors)):
                    store(partials, [index, block], totals[index])
        values = [lambda part, index=index: partials[index, part] for index in range(len(tensors))]
        count = TOTAL_BLOCKS
    with _later_launch(1, overlaps):
        thread = T.get_thread_binding()
        totals = _strided_sums(values, thread, _THREADS, count)
        over_block(totals, start, add_lanes, _THREADS, _THREADS)
        with when(thread == 0):
            for tensor, value in results(*(totals[index] for index in range(len(tensors)))).items():
                store(tensor, [0], T.cast(value, tensor.dtype))
