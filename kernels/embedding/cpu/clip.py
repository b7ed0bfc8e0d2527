"""The gradient of fake quantization on a CPU: zeroes `grad` wherever a looked-up row was clamped.

It runs on one thread, since lookups of the same row write to the same place.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from ..quantizer import Quantizer
from .rows import SOURCE, Table


def clip(workload: Workload, ahead: int) -> PrimFunc:
    problem = Problem.of(workload)
    count = T.dynamic("count")

    @T.prim_func
    def main(
        grad: T.Tensor((count if problem.sparse else problem.rows, problem.dim), problem.dtype),
        input: T.Tensor((count,), problem.index_dtype),
        weight: tensor(problem.table),  # (rows, dim)
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        eps: T.float32,
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups, table = Lookups(problem, input), Table(weight, problem, ahead)
            tasks = lookups.count
            for position in T.serial(tasks):
                quantizer = Quantizer(problem, scale, zero_point, eps)
                row = T.alloc_var("int32", init=table.look_up(lookups, position))
                table.calibrate(quantizer, row)

                # Most rows have nothing clamped, and a loop without a branch finds that out faster.
                clamped = T.alloc_var("int32", init=0)
                for column in T.serial(problem.dim):
                    clamped |= T.cast(quantizer.clamps(table[row, column]), "int32")
                if clamped != 0:
                    for column in T.serial(problem.dim):
                        if quantizer.clamps(table[row, column]):
                            grad[wide(position if problem.sparse else row), wide(column)] = 0

    return main
