"""The gradient of fake quantization on CUDA: a team zeroes `grad` wherever one looked-up row was clamped.

Only those rows are read, and not the whole table. Lookups of one row store the same zeros, so they may race.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..lookups import Lookups, wide
from ..problem import Problem
from ..quantizer import Quantizer
from .assertions import SOURCE
from .configs import Layout
from .team import Matrix, Team, blocks_for


def clip(workload: Workload, chunks: int, threads: int) -> PrimFunc:
    problem = Problem.of(workload)
    layout = Layout.of(problem, chunks)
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
        lookups = Lookups(problem, input)
        with T.Kernel(blocks_for(count, layout, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(layout, block, threads)
            if team.item < count:
                table = Matrix(team, weight, problem.table.element_strides)
                quantizer = Quantizer(problem, scale, zero_point, eps)
                loaded = table.registers(1)
                row = T.alloc_var("int32", init=lookups.row(team.item))
                table.load(loaded, 0, row, team.tile)
                table.calibrate(quantizer, loaded, 0, row)
                for element in T.unroll(layout.elements):
                    if T.And(team.owns(team.tile, element), quantizer.clamps(table.value(loaded, 0, element))):
                        grad[wide(team.item if problem.sparse else row), team.column(element)] = 0

    return main
