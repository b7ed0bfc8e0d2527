"""The second half of a table's dense gradient: each row's slots (see grouping.py) are summed, and it is written once.

So no float is added atomically, a 16-bit gradient is rounded once, and the table needs no pass to zero it.

A row with `piece` slots or more is *hot*, and would keep one team busy long after the others. So the slots are cut
into pieces of that length, and many teams first sum one piece each. A piece meets at most two hot rows, and has a row
of `partials` for each: on side 0 for that of its first slot, and on side 1 for one that starts later.
"""

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr
from ..lookups import Lookups, wide
from .configs import Layout
from .team import Matrix, Team, blocks_for, rolled

_THREADS = 128
_IN_FLIGHT = 4  # rows that are loaded before the first is added


def partial_rows(count: Expr, piece: int) -> Expr:
    return 2 * ceil_div(count, piece)


@T.macro
def sum_rows(
    lookups: Lookups,
    layout: Layout,
    unroll: int,
    piece: int,
    *,
    grad_out: Buffer,
    argmax: Buffer,
    keys: Buffer,
    half: int,
    ranges: Buffer,
    sources: Buffer,
    factors: Buffer,
    partials: Buffer,
    grad_weight: Buffer,
) -> None:
    rows = lookups.problem.rows

    # A team for each side of each piece. Most find no hot row there, and leave at once.
    with T.Kernel(blocks_for(partial_rows(lookups.count, piece), layout, _THREADS), threads=_THREADS) as block:
        team = Team(layout, block, _THREADS)
        if team.item < partial_rows(lookups.count, piece):
            begin, side = team.item // 2 * piece, team.item % 2
            end = T.min(begin + piece, lookups.count)
            row = T.alloc_var("int32", init=keys[half, T.Select(side == 0, begin, end - 1)])
            first = T.alloc_var("int32", init=ranges[wide(row), 0])
            past = T.alloc_var("int32", init=ranges[wide(row), 1])
            is_hot = T.And(row < rows, past - first >= piece)
            is_mine = T.alloc_var("bool", init=T.And(is_hot, T.Or(side == 0, first > begin)))
            if is_mine:
                total = _RowSum(team, row, first, grad_out, argmax, sources, factors)
                total.add_slots(T.max(begin, first), T.min(end, past))
                Matrix(team, partials).store(team.item, total.sums)

    # A team for every `unroll` rows of the table, looked up or not.
    items = ceil_div(rows, unroll)
    with T.Kernel(ceil_div(items * layout.tiles, _THREADS // layout.lanes), threads=_THREADS) as block:
        team = Team(layout, block, _THREADS)
        if team.item < items:
            bounds = T.alloc_local((unroll, 2), "int32")
            for each in T.unroll(unroll):
                for bound in T.vectorized(2):
                    bounds[each, bound] = ranges[wide(T.min(team.item * unroll + each, rows)), bound]
            for each in T.unroll(unroll):
                row = team.item * unroll + each
                if row < rows:
                    total = _RowSum(team, row, bounds[each, 0], grad_out, argmax, sources, factors)
                    if bounds[each, 1] - bounds[each, 0] >= piece:
                        total.add_pieces(partials, piece, bounds[each, 0] // piece, ceil_div(bounds[each, 1], piece))
                    elif bounds[each, 1] > bounds[each, 0]:
                        total.add_slots(bounds[each, 0], bounds[each, 1])
                    if lookups.problem.by_frequency and bounds[each, 1] - bounds[each, 0] > 1:
                        for element in T.unroll(layout.elements):
                            total.sums[element] /= T.cast(bounds[each, 1] - bounds[each, 0], "float32")
                    Matrix(team, grad_weight).store(row, total.sums)


class _RowSum:
    """One thread's part of the float32 sum of `row`, whose slots start at `first`. It begins as zeros."""

    def __init__(
        self, team: Team, row: Expr, first: Expr, grad_out: Buffer, argmax: Buffer, sources: Buffer, factors: Buffer
    ) -> None:
        self.team, self.row, self.first, self.elements = team, row, first, team.layout.elements
        self.grad_out, self.argmax, self.sources, self.factors = grad_out, argmax, sources, factors
        self.sums = T.alloc_local((self.elements,), "float32")
        self._clear()

    @inline
    def _clear(self) -> None:
        for element in T.unroll(self.elements):
            self.sums[element] = 0

    @inline
    def add_slots(self, begin: Expr, end: Expr) -> None:
        batches = T.alloc_var("int32", init=T.truncdiv(end - begin, _IN_FLIGHT))
        for step in rolled(batches):
            self._add_slots(begin + step * _IN_FLIGHT, _IN_FLIGHT)
        for step in rolled(end - begin - batches * _IN_FLIGHT):
            self._add_slots(begin + batches * _IN_FLIGHT + step, 1)

    @inline
    def _add_slots(self, begin: Expr, count: int) -> None:
        gradient = Matrix(self.team, self.grad_out)
        loaded, bags = gradient.registers(count), T.alloc_local((count,), "int32")
        for each in T.unroll(count):
            bags[each] = self.sources[begin + each]
            gradient.load(loaded, each, bags[each], self.team.tile)
        for each in T.unroll(count):
            for element in T.unroll(self.elements):
                self.sums[element] += self._term(
                    begin + each, bags[each], element, gradient.value(loaded, each, element)
                )

    def _term(self, slot: Expr, bag: Expr, element: Expr, value: Expr) -> Expr:
        if self.argmax is ABSENT:
            return value if self.factors is ABSENT else value * self.factors[slot]
        # A row wins once, however often it is in the bag.
        is_new = T.Or(slot == self.first, self.sources[T.max(slot - 1, 0)] != bag)
        won = self.argmax[wide(bag), self.team.column(element)] == self.row
        return T.Select(T.And(is_new, won), value, T.float32(0))

    @inline
    def add_pieces(self, partials: Buffer, piece: int, begin: Expr, end: Expr) -> None:
        batches = T.alloc_var("int32", init=T.truncdiv(end - begin, _IN_FLIGHT))
        for step in rolled(batches):
            self._add_pieces(partials, piece, begin + step * _IN_FLIGHT, _IN_FLIGHT)
        for step in rolled(end - begin - batches * _IN_FLIGHT):
            self._add_pieces(partials, piece, begin + batches * _IN_FLIGHT + step, 1)

    @inline
    def _add_pieces(self, partials: Buffer, piece: int, begin: Expr, count: int) -> None:
        pieces = Matrix(self.team, partials)
        loaded = pieces.registers(count)
        for each in T.unroll(count):
            side = T.cast(self.first > (begin + each) * piece, "int32")
            pieces.load(loaded, each, 2 * (begin + each) + side, self.team.tile)
        for each in T.unroll(count):
            for element in T.unroll(self.elements):
                self.sums[element] += pieces.value(loaded, each, element)
