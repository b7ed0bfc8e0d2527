"""The row reduction on CUDA: one thread's view of its team's row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import tilelang.language as T

from ...pieces.buffers import alias, once
from ...pieces.signatures import Absent
from ...pieces.sizes import FLOATS
from ...pieces.types import Buffer, Expr, Index
from ..c_math import exp, greater, lowest, minus
from ..row import Exponentials, Row, Schedule, Term, Terms, store, wanted, when
from .merging import Cluster, Merge, add_exponentials, add_lanes, over_block, started
from .sums import ColumnSums
from .teams import Teams
from .tile import Place, Places, Tile, unknown_zero


class Span:
    """Where a row lies in a matrix, and which parts of it a lane takes."""

    def __init__(self, teams: Teams, row: Expr, lane: Expr) -> None:
        width, inner, vector = teams.problem.width, teams.problem.inner, teams.vector
        self.teams, self.lane = teams, lane
        self.outer: Expr = row if inner == 1 else once(row // inner)
        self.inner: Index = 0 if inner == 1 else once(row % inner)
        self.start = T.cast(self.outer, "int64") * (width * inner) + self.inner
        self.head: Index = 0  # the elements before its first whole vector
        self.count: Index = teams.vectors
        if teams.is_peeled:
            self.head = once(T.cast(once(-self.start) & (vector - 1), "int32"))
            self.count = once(once(width - self.head) // vector)
        self.first = once((self.start + self.head) // vector)

    def body(self, tile: Index, is_whole: bool = False) -> Places:
        """Neighbouring lanes take neighbouring vectors, so their accesses coalesce."""
        teams = self.teams
        is_whole |= isinstance(tile, int) and (tile + 1) * teams.steps * teams.size <= teams.least_vectors

        def place(step: Index) -> Place:
            before = (tile * teams.steps + step) * teams.size
            position = before + self.lane
            exists = is_whole or T.Or(before + teams.size <= teams.least_vectors, position < self.count)
            index = self.first + T.cast(position * teams.problem.inner, "int64")
            return Place(exists, index, position, self.head + position * teams.vector)

        return place

    def edges(self) -> Places:
        """The first lanes take the elements before the first whole vector, and the next ones those after the last."""
        column = once(T.Select(self.lane < self.head, self.lane, self.count * self.teams.vector + self.lane))
        place = Place(column < self.teams.problem.width, self.start + T.cast(column, "int64"), column, column)
        return lambda step: place


@dataclass
class TeamRow(Row):
    """A team that is left without a row repeats the last one, to meet the barriers, and writes nothing."""

    schedule: Schedule
    span: Span
    exists: Expr | bool
    turn: Index  # how many rows the team has had
    tile: Tile
    edges: Tile | None
    cluster: Cluster | None
    column_sums: ColumnSums | None
    statistics: dict[str, Expr] = field(default_factory=dict)

    def _pass(self) -> Iterator[tuple[Tile, Places]]:
        teams = self.span.teams
        if teams.tiles == 1:
            yield self.tile, self.span.body(0)
        else:
            whole = teams.least_vectors // (teams.steps * teams.size)
            with T.serial(whole) as index:
                self.tile.load(places := self.span.body(index, is_whole=True))
                yield self.tile, places
            for last in range(whole, teams.tiles):
                self.tile.load(places := self.span.body(last))
                yield self.tile, places
        if self.edges:
            yield self.edges, self.span.edges()

    def _merged(self, values: Buffer, start: Sequence[Expr], merge: Merge) -> list[Expr]:
        over_block(values, start, merge, self.span.teams.lanes, self.span.teams.threads, self.turn)
        if self.cluster:
            self.cluster.merge(values, start, merge)
        if self.span.teams.tiles > 1:  # or the compiler would keep this pass's loads for the next, and spill
            self.span.first = once(self.span.first + unknown_zero(self.schedule))
        elif self.span.teams.stays_packed:
            self.tile.disguise()
        return [T.bind(values[index]) for index in range(len(start))]

    def sums(self, *terms: Term) -> list[Expr]:
        start = [T.float32(0)] * len(terms)
        totals = started(start)
        for tile, places in self._pass():
            of_tile = started(start)  # so that a long row's sum has few terms
            for at in tile.elements(places):
                for index, term in enumerate(terms):
                    store(of_tile, [index], of_tile[index] + term(at))
            for index in range(len(terms)):
                store(totals, [index], totals[index] + of_tile[index])
        return self._merged(totals, start, add_lanes)

    def exponentials(self, term: Term, keep: bool = False) -> Exponentials:
        """In one pass: a thread rescales its sum as its maximum grows. `each` is cheaper to take again than to keep."""
        start = [lowest(), T.float32(0)]
        found = started(start)
        for tile, places in self._pass():
            of_tile = started([found[0], T.float32(0)])
            for at in tile.elements(places):
                store(of_tile, [0], greater(of_tile[0], term(at)))
            if self.span.teams.stays_packed:
                tile.disguise()
            for at in tile.elements(places):
                store(of_tile, [1], of_tile[1] + exp(minus(term(at), of_tile[0])))
            store(found, [1], found[1] * exp(minus(found[0], of_tile[0])) + of_tile[1])
            store(found, [0], of_tile[0])
        peak, total = self._merged(found, start, add_exponentials)
        return Exponentials(peak, total, lambda at: exp(minus(term(at), peak)))

    def write(self, results: Terms, column_sums: Terms | None = None) -> None:
        written, summed = wanted(results), wanted(column_sums)
        with when(self.exists):
            for tile, places in self._pass():
                for step, place, vectors in tile.evaluate(places, [term for _, term in (*written, *summed)]):
                    for (tensor, _), floats in zip(written, vectors, strict=False):
                        tile.write(tensor, place, floats)
                    for (tensor, _), floats in zip(summed, vectors[len(written) :], strict=True):
                        assert self.column_sums is not None
                        self.column_sums.add(tensor, self.turn, step, place, floats)

    def _of_row(self, tensor: Buffer) -> tuple[Index, ...]:
        return (0,) if len(tensor.shape) == 1 else (self.span.outer, *[0] * (len(tensor.shape) - 2), self.span.inner)

    def value_of(self, tensor: Buffer) -> Expr:
        if tensor.name in self.statistics:
            return self.statistics[tensor.name]
        value = tensor[self._of_row(tensor)]
        return T.cast(value, "float32") if self.schedule.dtype_of(tensor) in FLOATS else value

    def element_of(self, tensor: Buffer, column: Expr) -> Expr:
        if len(tensor.shape) == 1:
            return T.cast(tensor[column], "float32")
        elements = alias(tensor, [T.cast(self.schedule.outer, "int64") * int(tensor.shape[-1])], tensor.dtype)
        index = once(self.span.start + T.cast(column * self.span.teams.problem.inner, "int64"))
        return T.cast(elements[index], "float32")

    def record(self, values: Mapping[Buffer | Absent, Expr]) -> None:
        with when(self.exists), when(self.span.lane == 0):
            for tensor, value in wanted(values):
                store(tensor, self._of_row(tensor), T.cast(value, tensor.dtype))
