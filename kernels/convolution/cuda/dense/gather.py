"""The `gather` strategy: a tiled matrix product that fetches its elements where they lie (an implicit GEMM).

A convolution multiplies the weight by a matrix that has a window of the input for each pixel, and its gradients are
such products too. That matrix is never built: a thread works out where each of its elements is in the image.
This serves any stride, dilation, groups and layout, but loads a pixel again for every tap that reads it.
"""

from typing import NamedTuple

import tilelang.language as T

from autotune import Workload

from ....pieces.signatures import ABSENT, tensor
from ....pieces.sizes import WARP
from ....pieces.types import Buffer, Expr, Index, PrimFunc
from .gather_configs import Tiling, tiling_of
from .limits import BLOCK
from .memory import SOURCE, elements, flat, kept, load, or_zero, store
from .merge import merge
from .operands import Job, Stages, Sweep
from .product import evaluate
from .warps import Accumulators, Fragments


def gather(workload: Workload, rows: int, columns: int, depth: int, warps: int, stages: int, splits: int) -> PrimFunc:
    """A block computes `rows` by `columns` of the result, over one of `splits` parts of the sum, `depth` at a time."""
    tiling = tiling_of(workload, rows, columns, depth, warps, stages, splits)
    product, problem = tiling.product, tiling.product.problem
    first_spec, second_spec, *_, result_spec = problem.tensors.values()
    steps, ahead = tiling.steps, stages - 1
    down, across = tiling.warp_blocks
    width = min(product.vector(product.result, product.columns), 4 if splits > 1 else 8)  # of a store

    @T.prim_func
    def main(
        first: tensor(first_spec),  # input, or grad_out for a gradient
        second: tensor(second_spec),  # weight, or input for the weight's gradient
        bias: tensor(problem.bias),  # (K,)
        result: tensor(result_spec),  # out, grad_input or grad_weight
        partials: T.Tensor((splits * result_spec.numel,), "float32") if splits > 1 else ABSENT,
    ) -> None:
        first, second, bias, result, partials = flat(first, second, bias, result, partials)
        left, right = (second, first) if product.left.view.name == "weight" else (first, second)

        with T.Kernel(tiling.blocks, threads=tiling.threads) as index:
            T.import_source(SOURCE)
            thread = T.get_thread_binding()
            job = Job(tiling, index)
            operands = Stages(tiling, job, left, right, thread)
            corner = _corner_of_warp(tiling, thread)

            sums = Accumulators(down * across, thread)
            for block in T.unroll(sums.count):
                for element in T.unroll(8):
                    point = _in_tile(tiling, corner, sums, block, element)
                    sums.values[block * 8 + element] = _bias_of(tiling, job, bias, point)

            # A software pipeline: the copies for `ahead` steps are on their way while one step is multiplied.
            operands.locate(0)
            for step in T.unroll(ahead):
                operands.request(step)
                T.ptx_commit_group()
                operands.locate(step + 1)
                operands.deliver(step)
            for step in T.unroll(steps, unroll_factor=1):
                T.ptx_wait_group(ahead - 1)
                T.sync_threads()
                if step + ahead < steps:
                    operands.request(step + ahead)
                T.ptx_commit_group()
                operands.locate(step + ahead + 1)  # here its divisions overlap the loads and the products
                if problem.dtype == "float32" and not problem.tf32:
                    _multiply_exactly(tiling, operands, step, corner, sums)
                else:
                    _multiply_on_tensor_cores(tiling, operands, step, corner, sums)
                if step + ahead < steps:
                    operands.deliver(step + ahead)

            # A lane's sums are scattered pairs. They pass through shared memory, so that each warp writes whole runs.
            staged = T.view(operands.shared, (tiling.shared_bytes // 4,), "float32")
            T.sync_threads()
            for pair in T.unroll(sums.count * 4):
                row, column = _in_tile(tiling, corner, sums, pair // 4, pair % 4 * 2)
                store(staged, (row * tiling.sums_pitch + column) // 2, 2, elements(sums.values, pair * 2))
            T.sync_threads()

            axes = (product.rows, product.columns)
            sweep = Sweep(job, product.result, axes, (rows, columns), width, thread, tiling.threads)
            sweep.locate_lines(job.corner[0])
            sweep.locate_positions(job.corner[1])
            if sweep.has_lines:
                for i in T.unroll(sweep.lines.count):
                    for j in T.unroll(sweep.positions.count):
                        if sweep.inside(i, j):
                            run = load(staged, sweep.in_shared(i, j, tiling.sums_pitch) // width, width)
                            vector = kept(sweep.offset(i, j) >> (width.bit_length() - 1), job.index_dtype)
                            if splits > 1:
                                before = job.split * (result_spec.numel // width)
                                store(partials, before + vector, width, elements(run))
                            else:
                                store(result, vector, width, elements(run))

        if splits > 1:
            merge(partials, splits, result, result_spec.numel)

    return main


class _Point(NamedTuple):
    """In a block's tile of the result."""

    row: Index
    column: Index


def _corner_of_warp(tiling: Tiling, thread: Expr) -> _Point:
    rows, columns = tiling.warp_tile
    warp, across = thread // WARP, tiling.columns // columns
    return _Point(warp // across * rows, warp % across * columns)


def _in_tile(tiling: Tiling, corner: _Point, sums: Accumulators, block: Index, element: Index) -> _Point:
    """Where one of this lane's sums belongs."""
    across = tiling.warp_blocks[1]
    row = corner.row + block // across * BLOCK + sums.row(element)
    return _Point(row, corner.column + block % across * BLOCK + sums.column(element))


def _bias_of(tiling: Tiling, job: Job, bias: Buffer, point: _Point) -> Expr:
    """What a sum starts from. Only the first split adds the bias."""
    if bias is ABSENT:
        return T.float32(0)
    product = tiling.product
    side = int(product.problem.channels_last)  # channels are then the columns
    out = job.corner[side] + point[side]
    channel = evaluate(product.out_channel, job.coordinates | {"out": out})
    return T.cast(or_zero(T.And(job.split == 0, out < product.extents["out"]), bias[channel]), "float32")


@T.macro
def _multiply_on_tensor_cores(tiling: Tiling, operands: Stages, step: Expr, corner: _Point, sums: Accumulators) -> None:
    dtype, (left_tile, right_tile), (down, across) = tiling.product.problem.dtype, tiling.tiles, tiling.warp_blocks
    left = Fragments(dtype, down, True, left_tile.pitch, left_tile.side.transposed)
    left_start = operands.start(step, 0) + left.at(corner.row, 0) + left.lane_start(sums.lane)
    right = Fragments(dtype, across, False, right_tile.pitch, right_tile.side.transposed)
    right_start = operands.start(step, 1) + right.at(corner.column, 0) + right.lane_start(sums.lane)
    for part in T.unroll(tiling.depth // left.depth):
        for row in T.unroll(down):
            left.load(row, operands.shared, left_start + left.at(row * BLOCK, part * left.depth))
        for column in T.unroll(across):
            right.load(column, operands.shared, right_start + right.at(column * BLOCK, part * left.depth))
        for block in T.unroll(sums.count):
            sums.multiply(block, left, block // across, right, block % across)


@T.macro
def _multiply_exactly(tiling: Tiling, operands: Stages, step: Expr, corner: _Point, sums: Accumulators) -> None:
    """For float32 that may not be rounded to TF32. A lane has the same sums as on tensor cores."""
    for k in T.unroll(tiling.depth, unroll_factor=4):
        for block in T.unroll(sums.count):
            for element in T.unroll(8):
                own = _in_tile(tiling, _Point(0, 0), sums, block, element)
                point = _Point(corner.row + own.row, corner.column + own.column)
                sums.values[block * 8 + element] += operands.term(step, *point, k)
