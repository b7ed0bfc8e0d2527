"""A table's dense gradient on CUDA. Lookups are grouped by row, summed in float32, and each row is written once.

So no float is added atomically, a 16-bit gradient is rounded once, and the table needs no pass to zero it. A row with
`piece` lookups or more is *hot*: many teams first sum a piece of its slots each.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..sizes import ceil_div
from . import cuda_grouping
from .cuda_team import Team, as_float, blocks, rolled
from .geometry import Layout
from .lookups import Lookups, wide

_THREADS = 128
_IN_FLIGHT = 4


class RowSum:
    """One thread's part of the sum of `row`, whose slots are from `first` up to `end`."""

    def __init__(self, team: Team, piece: int, row: Any, first: Any, end: Any) -> None:
        self.team, self.piece, self.row, self.first, self.end = team, piece, row, first, end
        self.problem, self.buffers = team.lookups.problem, team.lookups.buffers
        self.sums = team.floats()

    @inline
    def clear(self) -> None:
        for held in T.unroll(self.team.held):
            self.sums[held] = 0

    @inline
    def _in_batches(self, add: Any, begin: Any, end: Any) -> None:
        whole = T.alloc_var("int32", init=T.truncdiv(end - begin, _IN_FLIGHT))
        for step in rolled(whole):
            add(begin + step * _IN_FLIGHT, _IN_FLIGHT)
        for step in rolled(end - begin - whole * _IN_FLIGHT):
            add(begin + whole * _IN_FLIGHT + step, 1)

    def _term(self, slot: Any, bag: Any, held: Any, value: Any) -> Any:
        if self.problem.mode != "max":
            return value * self.buffers["factors"][slot] if self.problem.scaled else value
        # A row wins once, however often it is in the bag.
        is_new = T.Or(slot == self.first, self.buffers["sources"][T.max(slot - 1, 0)] != bag)
        won = self.buffers["argmax"][wide(bag), self.team.column(held)] == self.row
        return T.Select(T.And(is_new, won), value, T.float32(0))

    @inline
    def _add_slots(self, begin: Any, count: int) -> None:
        gradient = self.team.matrix("grad_out")
        registers, bags = gradient.registers(count), T.alloc_local((count,), "int32")
        for each in T.unroll(count):
            bags[each] = self.buffers["sources"][begin + each]
            gradient.load(registers, each, bags[each], self.team.tile)
        for each in T.unroll(count):
            for held in T.unroll(self.team.held):
                self.sums[held] += self._term(begin + each, bags[each], held, gradient.element(registers, each, held))

    @inline
    def _add_pieces(self, begin: Any, count: int) -> None:
        partials = self.team.matrix("partials", "float32")
        registers = partials.registers(count)
        for each in T.unroll(count):
            side = T.cast(self.first > (begin + each) * self.piece, "int32")
            partials.load(registers, each, 2 * (begin + each) + side, self.team.tile)
        for each in T.unroll(count):
            for held in T.unroll(self.team.held):
                self.sums[held] += partials.element(registers, each, held)

    def add_slots(self, begin: Any, end: Any) -> None:
        self._in_batches(self._add_slots, begin, end)

    @inline
    def add_all(self) -> None:
        if self.end - self.first >= self.piece:
            self._in_batches(self._add_pieces, self.first // self.piece, ceil_div(self.end, self.piece))
        elif self.end > self.first:
            self.add_slots(self.first, self.end)
        if self.problem.by_frequency and self.end - self.first > 1:
            for held in T.unroll(self.team.held):
                self.sums[held] /= as_float(self.end - self.first)


def _sides(lookups: Lookups, piece: int) -> Any:
    return 2 * ceil_div(lookups.count, piece)


@T.macro
def _sum_pieces(lookups: Lookups, layout: Layout, piece: int, last: int) -> None:
    """A piece meets at most two hot rows: on side 0 that of its first slot, and on side 1 one that starts later."""
    with T.Kernel(
        blocks(wide(_sides(lookups, piece)) * layout.tiles, layout.lanes, _THREADS), threads=_THREADS
    ) as block:
        team, buffers = Team(lookups, layout, block, _THREADS), lookups.buffers
        if team.item < _sides(lookups, piece):
            begin, side = team.item // 2 * piece, team.item % 2
            end = T.min(begin + piece, lookups.count)
            row = T.alloc_var("int32", init=buffers["keys"][last, T.Select(side == 0, begin, end - 1)])
            first = T.alloc_var("int32", init=buffers["ranges"][wide(row), 0])
            past = T.alloc_var("int32", init=buffers["ranges"][wide(row), 1])
            is_hot = T.And(row < lookups.problem.rows, past - first >= piece)
            is_mine = T.alloc_var("bool", init=T.And(is_hot, T.Or(side == 0, first > begin)))
            if is_mine:
                total = RowSum(team, piece, row, first, past)
                total.clear()
                total.add_slots(T.max(begin, first), T.min(end, past))
                team.matrix("partials", "float32").store(team.item, total.sums)


@T.macro
def _write_rows(lookups: Lookups, layout: Layout, piece: int, unroll: int) -> None:
    rows = lookups.problem.rows
    items = ceil_div(rows, unroll)
    with T.Kernel(ceil_div(items * layout.tiles, _THREADS // layout.lanes), threads=_THREADS) as block:
        team = Team(lookups, layout, block, _THREADS)
        if team.item < items:
            ranges = T.alloc_local((unroll, 2), "int32")
            for each in T.unroll(unroll):
                for bound in T.vectorized(2):
                    ranges[each, bound] = lookups.buffers["ranges"][wide(T.min(team.item * unroll + each, rows)), bound]
            for each in T.unroll(unroll):
                row = team.item * unroll + each
                if row < rows:
                    total = RowSum(team, piece, row, ranges[each, 0], ranges[each, 1])
                    total.clear()
                    total.add_all()
                    team.matrix("grad_weight").store(row, total.sums)


def _program(
    lookups: Lookups, group: Callable[[Lookups], int], chunks: int, unroll: int, piece: int, **scratch: TensorSpec
) -> Any:
    problem, count = lookups.problem, lookups.count
    layout = Layout.of(problem, chunks)
    scratch |= {
        "ranges": TensorSpec((problem.rows + 1, 2), "int32"),
        "keys": TensorSpec((2, count), "int32"),
        "places": TensorSpec((2, count), "int32"),
        "sources": TensorSpec((count,), "int32"),
        "partials": TensorSpec((_sides(lookups, piece), problem.dim), "float32"),
        **({"factors": TensorSpec((count,), "float32")} if problem.scaled else {}),
    }

    def body() -> None:
        _sum_pieces(lookups, layout, piece, group(lookups))
        _write_rows(lookups, layout, piece, unroll)

    return lookups.program(body, {"grad_weight": lookups.floats(problem.rows), **scratch})


def counted(workload: Any, chunks: int, unroll: int, piece: int) -> Any:
    return _program(Lookups(workload), cuda_grouping.group_by_counting, chunks, unroll, piece)


def radix(workload: Any, chunks: int, unroll: int, piece: int) -> Any:
    lookups = Lookups(workload)
    digits = 1 << cuda_grouping.radix_digits(lookups.problem.rows)[1]
    tallies = TensorSpec((digits, ceil_div(lookups.count, cuda_grouping.TILE)), "int32")
    totals = TensorSpec((digits,), "int32")
    return _program(lookups, cuda_grouping.group_by_sorting, chunks, unroll, piece, tallies=tallies, totals=totals)
