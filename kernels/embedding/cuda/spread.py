"""The values of a bag's sparse gradient on CUDA: a team gives one lookup its share of its bag's gradient."""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.types import PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from .assertions import SOURCE
from .configs import Layout
from .team import Matrix, Team, blocks_for


def spread(workload: Workload, chunks: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    dim, dtype, index_dtype = problem.dim, problem.dtype, problem.index_dtype
    count, bags = T.dynamic("count"), T.dynamic("bags")

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, dim), dtype),
        input: T.Tensor((count,), index_dtype),
        bag_of: T.Tensor((count,), index_dtype),
        sizes: T.Tensor((bags,), index_dtype),
        per_sample_weights: T.Tensor((count,), dtype) if problem.weighted else ABSENT,
        values: T.Tensor((count, dim), dtype),
    ) -> None:
        lookups = Lookups(problem, input, per_sample_weights, bags, bag_of, sizes)
        with T.Kernel(blocks_for(count, layout, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads)
            if team.item < count:
                gradient = Matrix(team, grad_out)
                loaded = gradient.registers(1)
                share = T.alloc_local((layout.elements,), "float32")
                bag = T.alloc_var("int32", init=lookups.bag(team.item))
                gradient.load(loaded, 0, bag, team.tile)
                factor = lookups.factor(team.item)
                used = lookups.has_gradient(team.item)
                # Selected, and not multiplied by 0: padding must get zeros even from an infinite gradient.
                for element in T.unroll(layout.elements):
                    share[element] = T.Select(used, gradient.value(loaded, 0, element) * factor, T.float32(0))
                Matrix(team, values).store(team.item, share)

    return main
