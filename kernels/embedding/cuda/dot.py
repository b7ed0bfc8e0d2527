"""The gradient of `per_sample_weights` on CUDA: the dot product of each lookup's row and its bag's gradient.

One team walks the whole row, so shuffles can finish the sum, with no shared memory and no atomics.
"""

import operator

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from ..quantizer import Quantizer
from .assertions import SOURCE
from .configs import Layout
from .team import Matrix, Team, blocks_for


def dot(workload: Workload, chunks: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    count, bags = T.dynamic("count"), T.dynamic("bags")

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, problem.dim), problem.dtype),
        input: T.Tensor((count,), problem.index_dtype),
        bag_of: T.Tensor((count,), problem.index_dtype),
        weight: tensor(problem.table),  # (rows, dim)
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        grad_per_sample_weights: T.Tensor((count,), problem.dtype),
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        lookups = Lookups(problem, input, bags=bags, bag_of=bag_of)
        with T.Kernel(blocks_for(count, layout, threads, whole_rows=True), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads, whole_rows=True)
            if team.item < count:
                table, gradient = Matrix(team, weight, problem.table.element_strides), Matrix(team, grad_out)
                quantizer = Quantizer(problem, scale, zero_point, eps)
                weights, grads = table.registers(1), gradient.registers(1)
                total = T.alloc_local((1,), "float32")
                row = T.alloc_var("int32", init=lookups.row(team.item))
                bag = T.alloc_var("int32", init=lookups.bag(team.item))

                total[0] = 0
                for tile in T.serial(layout.tiles):
                    table.load(weights, 0, row, tile)
                    gradient.load(grads, 0, bag, tile)
                    if tile == 0:
                        table.calibrate(quantizer, weights, 0, row)
                    for each in T.unroll(layout.elements):
                        if team.owns(tile, each):
                            total[0] += gradient.value(grads, 0, each) * quantizer.apply(table.value(weights, 0, each))

                team.all_reduce(total, operator.add)
                if team.lane == 0:
                    result = T.Select(lookups.has_gradient(team.item), total[0], T.float32(0))
                    grad_per_sample_weights[team.item] = T.cast(result, problem.dtype)

    return main
