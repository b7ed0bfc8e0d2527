"""`embedding` on a CPU: one thread checks the indices, and then each task copies a row, fake-quantized if asked."""

import tilelang.language as T

from autotune import Workload

from ...pieces.halves import as_stored
from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from ..quantizer import Quantizer
from .loops import parallel_if
from .rows import SOURCE, Table, check_indices, store


def gather(workload: Workload, ahead: int, grain: int) -> PrimFunc:
    problem = Problem.of(workload)
    stored = as_stored(problem.table)
    count = T.dynamic("count")

    @T.prim_func
    def main(
        input: T.Tensor((count,), problem.index_dtype),
        weight: tensor(stored),  # (rows, dim)
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        out: T.Tensor((count, problem.dim), stored.dtype),
        bad_index: T.Tensor((1,), "int32"),
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        with T.attr(0, "pragma_import_c", SOURCE):
            lookups, table = Lookups(problem, input), Table(weight, problem, ahead)
            check_indices(lookups, lookups.count, bad_index)

            tasks, work = lookups.count, lookups.elements
            for position in parallel_if(work >= grain, tasks):
                quantizer = Quantizer(problem, scale, zero_point, eps)
                row = T.alloc_var("int32", init=table.look_up(lookups, position))
                table.calibrate(quantizer, row)
                for column in T.serial(problem.dim):
                    if problem.quantizes:
                        store(out, (position, column), quantizer.apply(table[row, column]), problem.dtype)
                    else:
                        out[wide(position), wide(column)] = table.stored(row, column)

    return main
