"""`embedding` on CUDA: a team of threads copies `unroll` rows of the table, fake-quantizing them if the op asks.

The rows lie anywhere in memory, so the time goes on waiting for them. A team starts all its loads before it uses one.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.sizes import ceil_div
from ...pieces.types import PrimFunc
from ..lookups import Lookups
from ..problem import Problem
from ..quantizer import Quantizer
from .assertions import SOURCE, require
from .configs import Layout
from .team import Matrix, Team, blocks_for


def gather(workload: Workload, chunks: int, unroll: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
    count = T.dynamic("count")
    items = ceil_div(count, unroll)

    @T.prim_func
    def main(
        input: T.Tensor((count,), problem.index_dtype),
        weight: tensor(problem.table),  # (rows, dim)
        scale: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        zero_point: T.Tensor((problem.rows,), "float32") if problem.has_scales else ABSENT,
        out: T.Tensor((count, problem.dim), problem.dtype),
        eps: T.float32 if problem.quantizes else ABSENT,
    ) -> None:
        lookups = Lookups(problem, input)
        with T.Kernel(blocks_for(items, layout, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads)
            if team.item < items:
                table, result = Matrix(team, weight, problem.table.element_strides), Matrix(team, out)
                quantizer = Quantizer(problem, scale, zero_point, eps)
                loaded = table.registers(unroll)
                values = T.alloc_local((layout.elements,), "float32")
                rows = T.alloc_local((unroll,), "int32")
                bad = T.alloc_var("int32", init=0)

                # Slots past the end repeat the last lookup, so that no branch stands between the loads.
                for slot in T.unroll(unroll):
                    position = T.min(team.item * unroll + slot, lookups.count - 1)
                    bad |= T.cast(T.Not(lookups.is_row(input[position])), "int32")
                    rows[slot] = lookups.row(position)
                    table.load(loaded, slot, rows[slot], team.tile)

                for slot in T.unroll(unroll):
                    table.calibrate(quantizer, loaded, slot, rows[slot])
                    for element in T.unroll(layout.elements):
                        values[element] = quantizer.apply(table.value(loaded, slot, element))
                    if team.item * unroll + slot < lookups.count:
                        result.store(team.item * unroll + slot, values)
                require(bad == 0, "bad_index")

    return main
