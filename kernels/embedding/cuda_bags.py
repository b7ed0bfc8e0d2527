"""Embedding bags on CUDA. A team pools a bag, with `unroll` rows in flight."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ..sizes import ceil_div
from .cuda_team import SOURCE, Team, as_float, blocks, require, rolled
from .geometry import Layout
from .lookups import Lookups, wide
from .quantizer import Quantizer


class Bag:
    """One thread's part of a bag. The loop has no branches: an unused slot reads row 0, and is then left out."""

    def __init__(self, team: Team, unroll: int) -> None:
        self.team, self.unroll, self.lookups = team, unroll, team.lookups
        self.problem, self.buffers = team.lookups.problem, team.lookups.buffers
        self.table, self.levels = team.matrix("weight"), Quantizer(team.lookups)
        self.registers, self.pooled = self.table.registers(unroll), team.floats()
        self.winners = T.alloc_local((team.held,), "int32") if self.problem.mode == "max" else None
        self.factors = T.alloc_local((unroll,), "float32") if self.problem.weighted else None
        self.indices, self.rows = T.alloc_local((unroll,), self.problem.index_dtype), T.alloc_local((unroll,), "int32")
        self.size, self.bad = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")

    @inline
    def _fetch_indices(self, first: Any) -> None:
        for slot in T.unroll(self.unroll):
            self.indices[slot] = self.buffers["input"][T.min(first + slot, self.lookups.count - 1)]

    @inline
    def _fetch_rows(self, first: Any, end: Any) -> None:
        for slot in T.unroll(self.unroll):
            index = self.indices[slot]
            self.bad[0] |= T.cast(T.And(first + slot < end, T.Not(self.lookups.is_row(index))), "int32")
            self.rows[slot] = T.Select(
                T.And(first + slot < end, self.lookups.counts(index)), T.cast(index, "int32"), -1
            )
            self.table.load(self.registers, slot, T.max(self.rows[slot], 0), self.team.tile)
            if self.factors is not None:
                self.factors[slot] = self.lookups.factor(T.min(first + slot, self.lookups.count - 1), as_float)

    @inline
    def _add(self, slot: Any) -> None:
        row = self.rows[slot]
        self.team.prepare(self.levels, self.table, self.registers, slot, T.max(row, 0))
        for held in T.unroll(self.team.held):
            value = self.levels.apply(self.table.element(self.registers, slot, held))
            if self.winners is None:
                term = value if self.factors is None else value * self.factors[slot]
                self.pooled[held] = T.Select(row >= 0, self.pooled[held] + term, self.pooled[held])
            elif T.And(row >= 0, T.Or(self.size[0] == 0, value > self.pooled[held])):
                self.winners[held] = row
                self.pooled[held] = value
        self.size[0] += T.cast(row >= 0, "int32")

    @inline
    def pool(self, begin: Any, end: Any) -> None:
        self.size[0] = 0
        self.bad[0] = 0
        for held in T.unroll(self.team.held):
            self.pooled[held] = 0
            if self.winners is not None:
                self.winners[held] = -1
        self._fetch_indices(begin)
        for step in T.serial(ceil_div(end - begin, self.unroll)):
            first = begin + step * self.unroll
            self._fetch_rows(first, end)
            self._fetch_indices(first + self.unroll)  # a step early, or ptxas adds one row before it loads the rest
            for slot in T.unroll(self.unroll):
                self._add(slot)

    @inline
    def write(self) -> None:
        team, dtype = self.team, self.problem.index_dtype
        for held in T.unroll(team.held):
            if self.problem.mode == "mean":
                self.pooled[held] /= as_float(T.max(self.size[0], 1))
            if self.winners is not None and team.owns_element(team.tile, held):
                self.buffers["argmax"][wide(team.item), team.column(held)] = T.cast(self.winners[held], dtype)
        team.matrix("out").store(team.item, self.pooled)
        if T.And(team.tile == 0, team.lane == 0):
            self.buffers["sizes"][team.item] = T.cast(self.size[0], dtype)

    @inline
    def assign(self, begin: Any, end: Any, bag: Any) -> None:
        lanes = self.team.layout.lanes
        for step in rolled(ceil_div(end - begin - self.team.lane, lanes)):
            self.buffers["bag_of"][begin + step * lanes + self.team.lane] = T.cast(bag, self.problem.index_dtype)


def pool(workload: Any, chunks: int, unroll: int, threads: int) -> Any:
    lookups = Lookups(workload)
    layout = Layout.of(lookups.problem, chunks)

    @T.macro
    def body() -> None:
        with T.Kernel(blocks(wide(lookups.bags) * layout.tiles, layout.lanes, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(lookups, layout, block, threads)
            if team.item < lookups.bags:
                bag = Bag(team, unroll)
                given_begin = T.alloc_var("int64", init=lookups.edge(team.item))
                given_end = T.alloc_var("int64", init=lookups.edge(team.item + 1))
                if "offsets" in lookups.buffers:
                    require(lookups.spans_a_bag(team.item, given_begin, given_end), "bad_offsets")
                begin = T.alloc_var("int32", init=T.cast(given_begin, "int32"))
                end = T.alloc_var("int32", init=T.cast(given_end, "int32"))
                bag.pool(begin, end)
                bag.write()
                if team.tile == 0:
                    bag.assign(begin, end, team.item)
                    if lookups.problem.include_last_offset and team.item == lookups.bags - 1:
                        bag.assign(end, lookups.count, lookups.bags)
                require(bag.bad[0] == 0, "bad_index")

    return lookups.program(body, lookups.bag_outputs())
