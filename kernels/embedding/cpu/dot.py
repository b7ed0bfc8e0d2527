"""The gradient of `per_sample_weights` on a CPU: the dot product of each lookup's row and its bag's gradient."""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import zeros
from ...pieces.halves import as_stored
from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from ..quantizer import Quantizer
from .loops import parallel_if
from .rows import SOURCE, Table, load, store

_LANES = 16  # separate sums let the compiler vectorise without reordering additions


def dot(workload: Workload, ahead: int, grain: int) -> PrimFunc:
    problem = Problem.of(workload)
    dtype, stored = problem.dtype, as_stored(problem.table)
    whole, rest = divmod(problem.dim, _LANES)
    count, bags = T.dynamic("count"), T.dynamic("bags")

    @T.prim_func
    def main(
        grad_out: T.Tensor((bags, problem.dim), stored.dtype),
        input: T.Tensor((count,), problem.index_dtype),
        bag_of: T.Tensor((count,), problem.index_dtype),
        weight: tensor(stored),  # (rows, dim)
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        grad_per_sample_weights: T.Tensor((count,), stored.dtype),
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups, table = Lookups(problem, input, bags=bags, bag_of=bag_of), Table(weight, problem, ahead)
            tasks, work = lookups.count, lookups.elements
            for position in parallel_if(work >= grain, tasks):
                quantizer = Quantizer(problem, scale, zero_point, eps)
                sums = zeros(_LANES, "float32")
                row = T.alloc_var("int32", init=table.look_up(lookups, position))
                bag = T.alloc_var("int32", init=lookups.bag(position))
                table.calibrate(quantizer, row)

                for part, lane in T.grid(whole, _LANES):
                    column = part * _LANES + lane
                    sums[lane] += load(grad_out, bag, column, dtype) * quantizer.apply(table[row, column])
                for lane in T.serial(rest):
                    column = whole * _LANES + lane
                    sums[lane] += load(grad_out, bag, column, dtype) * quantizer.apply(table[row, column])

                total = T.alloc_var("float32", init=0)
                for lane in T.serial(_LANES):
                    total += sums[lane]
                result = T.Select(lookups.has_gradient(position), total, T.float32(0))
                store(grad_per_sample_weights, (position,), result, dtype)

    return main
