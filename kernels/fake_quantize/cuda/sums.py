"""The steps that `planes` and `columns` share. Sums are added in a fixed order, so results never vary.

A *pair* is two sums: of the terms of a scale's gradient, and of those of a zero point's.
"""

import tilelang.language as T

from ...pieces.buffers import at_most
from ...pieces.sizes import WARP, ceil_div
from ...pieces.sums import Sums
from ...pieces.types import Buffer, Expr, Index
from ...pieces.vectors import Vectors
from ..formulas import gated
from .configs import GENERIC_THREADS, Blocks
from .lanes import Lanes

_MERGED_AT_ONCE = 4  # loads in flight for each thread


def as_grid(count: Index) -> Index:
    return count if isinstance(count, int) else T.cast(count, "int32")


@T.macro
def sweep(
    blocks: Blocks,
    grad_out: Buffer,
    input: Buffer,
    grad_input: Buffer,
    lanes: Lanes,
    sums: Sums,
    own: Index,
    first: Expr,
    active: "Expr | bool",
) -> None:
    """Writes `grad_input` and fills `sums`, for a thread's positions in its `own` channel or column from `first` on."""
    formulas, width = lanes.formulas, blocks.width
    inputs, gradients, results = (Vectors(each, blocks.problem.x, width) for each in (input, grad_out, grad_input))
    xs, dys = inputs.registers(blocks.steps), gradients.registers(blocks.steps)
    values = T.alloc_local((width,), "float32")
    sums.clear()
    for turn in T.serial(blocks.turns):
        for step in T.unroll(blocks.steps):  # all are loaded before the first is used
            position = first + (turn * blocks.steps + step) * blocks.depth
            if T.And(active, position < blocks.positions):
                inputs.load(xs, step, blocks.vector_at(own, position))
                gradients.load(dys, step, blocks.vector_at(own, position))
        for step in T.unroll(blocks.steps):
            position = first + (turn * blocks.steps + step) * blocks.depth
            if T.And(active, position < blocks.positions):
                for lane in T.unroll(width):
                    x, dy = inputs.element(xs, step, lane), gradients.element(dys, step, lane)
                    level = formulas.level(x, lanes[lane])
                    clamped = formulas.clamp(level)
                    values[lane] = gated(dy, level == clamped)
                    sums.absorb(lane % sums.rows, formulas.terms(x, dy, level, clamped, lanes[lane]))
                results.store(blocks.vector_at(own, position), values)


@T.macro
def record(sums: Sums, channel: Index, grad_scale: Buffer, grad_zero_point: Buffer, grad_factor: Expr) -> None:
    of_scale = sums.values[0, 0] * grad_factor
    grad_scale[channel] = T.cast(of_scale, grad_scale.dtype)
    of_zero_point = sums.values[0, 1] * grad_factor
    grad_zero_point[channel] = T.cast(of_zero_point, grad_zero_point.dtype)


@T.macro
def merge(blocks: Blocks, pairs: Buffer, grad_scale: Buffer, grad_zero_point: Buffer, grad_factor: Expr) -> None:
    """The second launch: a block adds the pairs of one channel."""
    problem, count = blocks.problem, blocks.partials
    threads = GENERIC_THREADS if problem.generic else WARP * at_most(ceil_div(count, WARP * _MERGED_AT_ONCE), 32)
    with T.Kernel(as_grid(problem.channels), threads=threads) as block:
        thread, channel = T.get_thread_binding(), T.cast(block, problem.index_dtype)
        sums, fetched = Sums(), Sums(_MERGED_AT_ONCE)
        sums.clear()
        for turn in T.serial(ceil_div(count, threads * _MERGED_AT_ONCE)):
            fetched.clear()
            for step in T.unroll(_MERGED_AT_ONCE):
                entry = (turn * _MERGED_AT_ONCE + step) * threads + thread
                if entry < count:
                    for field in T.vectorized(2):
                        fetched.values[step, field] = pairs[channel * count + entry, field]
            for step in T.unroll(_MERGED_AT_ONCE):
                sums.absorb(0, fetched[step])
        sums.reduce_block(thread, threads, threads)
        if thread == 0:
            record(sums, channel, grad_scale, grad_zero_point, grad_factor)
