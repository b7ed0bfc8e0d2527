"""A table's dense gradient for a few lookups, in one launch: the team of each row searches all the lookups for its own.

Grouping them first takes five launches, which cost more than the search while the lookups are few. A row's lookups are
added in their order, so the result is the same on every run.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from .assertions import SOURCE, require
from .configs import Layout
from .team import Matrix, Team, rolled

_LINE_BYTES = 128
_MOST_VOTES, _MOST_KEYS = 64, 8  # in a round of the search: the bits of a word, and what one lane loads
_PREFETCH = """
#ifndef EMBEDDING_PREFETCH
#define EMBEDDING_PREFETCH
static __device__ __forceinline__ void embedding_prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}
#endif
"""


def scan(workload: Workload, chunks: int, unroll: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    rows, dim, dtype, index_dtype = problem.rows, problem.dim, problem.dtype, problem.index_dtype
    count = T.dynamic("count")
    bags = T.dynamic("bags") if problem.has_bags else count
    line, span = _LINE_BYTES // problem.itemsize, min(_MOST_VOTES, _MOST_KEYS * layout.lanes)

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
            T.import_source(SOURCE + _PREFETCH)
            team = Team(layout, block, threads)
            # The kernel's time is that of its waits for memory, so the gradient comes while the indices do.
            start = T.alloc_var("int64", init=wide(block * threads + T.get_thread_binding()) * line)
            if start < wide(lookups.bags) * dim:
                T.call_extern("void", "embedding_prefetch", T.address_of(grad_out[start // dim, start % dim]))

            if team.item < rows:
                sums = T.alloc_local((layout.elements,), "float32")
                for element in T.unroll(layout.elements):
                    sums[element] = 0
                frequency = T.alloc_var("int32", init=0)

                for turn in rolled(ceil_div(lookups.count, span)):
                    first = turn * span
                    votes = _find_lookups(lookups, team, first, span // layout.lanes)
                    frequency += T.cast(T.popcount(votes[0]), "int32")
                    while votes[0] != 0:
                        _add_lookups(sums, votes, first, unroll, lookups, Matrix(team, grad_out))

                if problem.by_frequency:
                    for element in T.unroll(layout.elements):
                        sums[element] /= T.cast(T.max(frequency, 1), "float32")
                Matrix(team, grad_weight).store(team.item, sums)

    return main


@T.macro
def _find_lookups(lookups: Lookups, team: Team, first: Expr, steps: int) -> Buffer:
    """A word with a bit for each lookup from `first` on that is of the team's row. All loads come before any vote."""
    lanes = team.layout.lanes
    matches, is_valid = T.alloc_local((steps,), "bool"), T.alloc_var("bool", init=True)
    for step in T.unroll(steps):
        wanted = first + step * lanes + team.lane
        position = T.alloc_var("int32", init=T.min(wanted, lookups.count - 1))
        index = T.alloc_var(lookups.input.dtype, init=lookups.input[position])
        has_bag = T.alloc_var("bool", init=lookups.has_bag(position))
        is_valid = T.And(is_valid, T.Or(lookups.is_row(index), T.Not(has_bag)))
        is_own = T.And(lookups.is_used(index), T.cast(index, "int32") == team.item)
        matches[step] = T.And(wanted < lookups.count, T.And(has_bag, is_own))
    require(is_valid, "bad_index")
    votes = T.alloc_local((1,), "uint64")
    votes[0] = 0
    for step in T.unroll(steps):
        votes[0] = votes[0] | T.cast(team.vote(matches[step]), "uint64") << T.cast(step * lanes, "uint64")
    return votes


@T.macro
def _add_lookups(sums: Buffer, votes: Buffer, first: Expr, most: int, lookups: Lookups, gradient: Matrix) -> None:
    """Takes the lowest votes, and loads all their rows before it adds any, so that the loads wait together."""
    loaded, positions = gradient.registers(most), T.alloc_local((most,), "int32")
    for each in T.unroll(most):
        positions[each] = -1
        if votes[0] != 0:
            positions[each] = first + T.call_extern("int32", "__ffsll", votes[0]) - 1
            votes[0] = votes[0] & (votes[0] - T.uint64(1))
            gradient.load(loaded, each, lookups.bag(positions[each]), gradient.team.tile)
    for each in T.unroll(most):
        if positions[each] >= 0:
            factor = T.alloc_var("float32", init=lookups.factor(positions[each]))
            for element in T.unroll(gradient.layout.elements):
                sums[element] += gradient.value(loaded, each, element) * factor
