"""`embedding_bag` on CUDA: a team of threads pools one bag in its registers, with `unroll` rows in flight.

It also saves what the backward pass needs: each lookup's bag, each bag's size, and in max mode the rows that won.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, PrimFunc
from ..lookups import Bags, Lookups, wide
from ..problem import Problem
from ..quantizer import Quantizer
from .assertions import SOURCE, require
from .configs import Layout
from .team import Matrix, Team, blocks_for, rolled


def pool(workload: Workload, chunks: int, unroll: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    dim, dtype, index_dtype, is_max = problem.dim, problem.dtype, problem.index_dtype, problem.mode == "max"
    offsets_spec = workload["offsets"]
    count, bag_count, edges = T.dynamic("count"), T.dynamic("bags"), T.dynamic("edges")

    @T.prim_func
    def main(
        input: T.Tensor((count,), index_dtype),
        weight: tensor(problem.table),  # (rows, dim)
        offsets: T.Tensor((edges,), offsets_spec.dtype) if offsets_spec else ABSENT,
        per_sample_weights: T.Tensor((count,), dtype) if problem.weighted else ABSENT,
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        out: T.Tensor((bag_count, dim), dtype),
        bag_of: T.Tensor((count,), index_dtype),
        sizes: T.Tensor((bag_count,), index_dtype),
        argmax: T.Tensor((bag_count, dim), index_dtype) if is_max else ABSENT,
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        lookups = Lookups(problem, input, per_sample_weights)
        bags = Bags(lookups, bag_count, offsets)
        with T.Kernel(blocks_for(bags.count, layout, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads)
            if team.item < bags.count:
                table = Matrix(team, weight, problem.table.element_strides)
                quantizer = Quantizer(problem, scale, zero_point, eps)
                loaded = table.registers(unroll)
                pooled = T.alloc_local((layout.elements,), "float32")
                winners: Buffer = T.alloc_local((layout.elements,), "int32") if is_max else ABSENT
                factors: Buffer = T.alloc_local((unroll,), "float32") if problem.weighted else ABSENT
                indices = T.alloc_local((unroll,), index_dtype)
                rows = T.alloc_local((unroll,), "int32")  # -1 in a slot that is padding, or past the bag's end
                size = T.alloc_local((1,), "int32")
                bad = T.alloc_local((1,), "int32")

                # The offsets are checked in 64 bits, since a bad one could look good in 32.
                given_start = T.alloc_var("int64", init=bags.edge(team.item))
                given_stop = T.alloc_var("int64", init=bags.edge(team.item + 1))
                if offsets is not ABSENT:
                    require(bags.is_valid(team.item, given_start, given_stop), "bad_offsets")
                start = T.alloc_var("int32", init=T.cast(given_start, "int32"))
                stop = T.alloc_var("int32", init=T.cast(given_stop, "int32"))
                begin, end = start, stop

                size[0] = 0
                bad[0] = 0
                for element in T.unroll(layout.elements):
                    pooled[element] = 0
                    if is_max:
                        winners[element] = -1

                _load_indices(indices, lookups, begin, unroll)
                for step in T.serial(ceil_div(end - begin, unroll)):
                    first = begin + step * unroll
                    # No branch stands between the loads: an unused slot reads row 0, and is left out below.
                    for slot in T.unroll(unroll):
                        index = indices[slot]
                        bad[0] |= T.cast(T.And(first + slot < end, T.Not(lookups.is_row(index))), "int32")
                        rows[slot] = T.Select(
                            T.And(first + slot < end, lookups.is_used(index)), T.cast(index, "int32"), -1
                        )
                        table.load(loaded, slot, T.max(rows[slot], 0), team.tile)
                        if problem.weighted:
                            factors[slot] = lookups.factor(T.min(first + slot, lookups.count - 1))

                    # A step early, or ptxas adds one row before it loads the rest.
                    _load_indices(indices, lookups, first + unroll, unroll)

                    for slot in T.unroll(unroll):
                        row = rows[slot]
                        table.calibrate(quantizer, loaded, slot, T.max(row, 0))
                        for element in T.unroll(layout.elements):
                            value = quantizer.apply(table.value(loaded, slot, element))
                            if not is_max:
                                term = value * factors[slot] if problem.weighted else value
                                pooled[element] = T.Select(row >= 0, pooled[element] + term, pooled[element])
                            elif T.And(row >= 0, T.Or(size[0] == 0, value > pooled[element])):
                                winners[element] = row
                                pooled[element] = value
                        size[0] += T.cast(row >= 0, "int32")

                for element in T.unroll(layout.elements):
                    if problem.mode == "mean":
                        pooled[element] /= T.cast(T.max(size[0], 1), "float32")
                    if is_max and team.owns(team.tile, element):
                        argmax[wide(team.item), team.column(element)] = T.cast(winners[element], index_dtype)
                Matrix(team, out).store(team.item, pooled)

                # A wide row has several teams. That of its first tile writes what does not depend on the column.
                if T.And(team.tile == 0, team.lane == 0):
                    sizes[team.item] = T.cast(size[0], index_dtype)
                if team.tile == 0:
                    _fill(bag_of, team, start, stop, team.item)
                    if problem.include_last_offset and team.item == bags.count - 1:
                        _fill(bag_of, team, stop, lookups.count, bags.count)  # these belong to no bag
                require(bad[0] == 0, "bad_index")

    return main


@T.macro
def _load_indices(indices: Buffer, lookups: Lookups, first: Expr, unroll: int) -> None:
    for slot in T.unroll(unroll):
        indices[slot] = lookups.input[T.min(first + slot, lookups.count - 1)]


@T.macro
def _fill(bag_of: Buffer, team: Team, begin: Expr, end: Expr, bag: Expr) -> None:
    """`bag_of[begin:end] = bag`, shared among the team."""
    lanes = team.layout.lanes
    for step in rolled(ceil_div(end - begin - team.lane, lanes)):
        bag_of[begin + step * lanes + team.lane] = T.cast(bag, bag_of.dtype)
