"""A table's dense gradient for a few lookups, in one launch: the team of each row searches all the lookups for its own.

Grouping them first takes five launches, which cost more than the search while the lookups are few. A row's lookups are
added in their order, so the result is the same on every run.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from .assertions import SOURCE
from .configs import Layout
from .grouping import checked_key
from .team import Matrix, Team, rolled


def scan(workload: Workload, chunks: int, unroll: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    rows, dim, dtype, index_dtype = problem.rows, problem.dim, problem.dtype, problem.index_dtype
    count = T.dynamic("count")
    bags = T.dynamic("bags") if problem.has_bags else count

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype) if problem.has_bags else ABSENT,
        sizes: T.Tensor((bags,), index_dtype) if problem.has_bags else ABSENT,
        per_sample_weights: T.Tensor((count,), dtype) if problem.weighted else ABSENT,
        grad_weight: T.Tensor((rows, dim), dtype),
    ) -> None:
        lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)

        with T.Kernel(ceil_div(rows * layout.tiles, threads // layout.lanes), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads)
            if team.item < rows:
                sums = T.alloc_local((layout.elements,), "float32")
                for element in T.unroll(layout.elements):
                    sums[element] = 0
                frequency = T.alloc_var("int32", init=0)

                # Each lane reads one lookup, and a vote tells the team which of them are of its row.
                for step in rolled(ceil_div(lookups.count, layout.lanes)):
                    first = step * layout.lanes
                    key = T.alloc_var("int32", init=rows)
                    if first + team.lane < lookups.count:
                        key = checked_key(lookups, first + team.lane)
                    votes = T.alloc_local((1,), "uint32")
                    votes[0] = team.vote(key == team.item)
                    frequency += T.cast(T.popcount(votes[0]), "int32")
                    while votes[0] != 0:
                        _add_lookups(sums, votes, first, unroll, lookups, Matrix(team, grad_out))

                if problem.by_frequency:
                    for element in T.unroll(layout.elements):
                        sums[element] /= T.cast(T.max(frequency, 1), "float32")
                Matrix(team, grad_weight).store(team.item, sums)

    return main


@T.macro
def _add_lookups(sums: Buffer, votes: Buffer, first: Expr, most: int, lookups: Lookups, gradient: Matrix) -> None:
    """Takes the lowest votes, and loads all their rows before it adds any, so that the loads wait together."""
    loaded, positions = gradient.registers(most), T.alloc_local((most,), "int32")
    for each in T.unroll(most):
        positions[each] = -1
        if votes[0] != 0:
            positions[each] = first + T.call_extern("int32", "__ffs", votes[0]) - 1
            votes[0] = votes[0] & (votes[0] - T.uint32(1))
            gradient.load(loaded, each, lookups.bag(positions[each]), gradient.team.tile)
    for each in T.unroll(most):
        if positions[each] >= 0:
            factor = T.alloc_var("float32", init=lookups.factor(positions[each]))
            for element in T.unroll(gradient.layout.elements):
                sums[element] += gradient.value(loaded, each, element) * factor
