"""The classic tiled product on tensor cores: a block for each job, and a pipeline through shared memory.

It runs on any card and reads operands of any size in place. On an H100 it wins where they would have to be copied for
TMA.
"""

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..operands import Epilogue
from ..problem import Problem, Specs
from . import tf32
from .configs import Tiling
from .jobs import add_shares, place, store
from .tiles import load_tile, tile_shape


def mma(
    workload: Workload,
    device: Device,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
    threads: int,
    swizzle: int,
    splits: int,
) -> PrimFunc:
    problem, specs = Problem.of(workload), Specs.of(workload)
    tiling = Tiling(problem, device, rows, columns, depth, stages, threads, swizzle, splits)
    steps = tiling.steps

    @T.prim_func
    def main(
        addend: tensor(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: tensor(specs.left),  # (m, k)
        right: tensor(specs.right),  # (k, n)
        bias: tensor(specs.bias),  # of linear: (n,)
        out: tensor(specs.out),  # (m, n)
        partials: T.Tensor(tiling.partials_shape, "float32") if splits > 1 else ABSENT,
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        epilogue = Epilogue(problem, out, addend, bias, beta, alpha)
        with T.Kernel(tiling.jobs, threads=threads) as job:
            sums = T.alloc_fragment((rows, columns), "float32")
            left_tile = T.alloc_shared(tile_shape(problem.left, rows, depth), problem.dtype)
            right_tile = T.alloc_shared(tile_shape(problem.right, depth, columns), problem.dtype)
            row, column, share = place(tiling, job)
            if tiling.overlaps:
                T.pdl_trigger()  # lets the launch that adds the shares start early

            T.clear(sums)
            # TileLang keeps `stages` copies of each tile, and loads the later ones while the first is multiplied.
            for step in T.Pipelined(steps, num_stages=stages):
                load_tile(problem.left, left, left_tile, row, (share * steps + step) * depth)
                load_tile(problem.right, right, right_tile, (share * steps + step) * depth, column)
                if problem.dtype == "float32":
                    tf32.gemm(tiling, left_tile, right_tile, sums)
                else:
                    T.gemm(left_tile, right_tile, sums, problem.left.transposed, problem.right.transposed)

            for down, across in T.Parallel(rows, columns):
                store(tiling, epilogue, partials, row + down, column + across, share, sums[down, across])

        if splits > 1:
            add_shares(tiling, epilogue, partials)

    return main
