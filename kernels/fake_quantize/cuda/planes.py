"""A learnable backward op, where a block takes a part of one channel.

Its threads all have the same scale and zero point, and add their sums into one pair. If the block has all of its
channel, those are the gradients; otherwise a second launch adds the blocks' pairs. It suits planes that fill a warp.
"""

import tilelang.language as T

from autotune import TensorSpec, Workload

from ...pieces.buffers import alias
from ...pieces.signatures import ABSENT
from ...pieces.sums import Sums
from ...pieces.types import Buffer, PrimFunc
from ..formulas import HELPERS, Formulas
from ..problem import gradient_of
from ..signatures import FIXED_SIZES, Types
from .configs import Blocks, blocks_of
from .lanes import Lanes
from .sums import as_grid, merge, record, sweep


def planes(workload: Workload, threads: int, steps: int, turns: int) -> PrimFunc:
    return backward(blocks_of(workload, threads, steps, turns), FIXED_SIZES)


def backward(blocks: Blocks, types: Types) -> PrimFunc:
    problem, threads, splits = blocks.problem, blocks.threads, blocks.splits
    merges = problem.generic or splits > 1
    pair_count = problem.channels * blocks.partials

    @T.prim_func
    def main(
        grad_out: types.tensor(problem.activations),  # (outer, channels, inner), in the order of memory
        input: types.tensor(problem.activations),
        scale: types.tensor(problem.scale),  # (channels,)
        zero_point: types.tensor(problem.zero_point),  # (channels,)
        grad_input: types.tensor(problem.activations),
        grad_scale: types.tensor(gradient_of(problem.scale)),
        grad_zero_point: types.tensor(gradient_of(problem.zero_point)),
        partials: types.tensor(TensorSpec((2 * pair_count,), "float32")) if merges else ABSENT,
        grad_factor: T.float32,
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        pairs: Buffer = alias(partials, (pair_count, 2), "float32") if merges else ABSENT
        with T.Kernel(as_grid(blocks.count), threads=threads) as block:
            T.import_source(HELPERS)
            index, thread = T.cast(block, problem.index_dtype), T.get_thread_binding()
            channel, split = index // splits, index % splits
            lanes = Lanes(Formulas(problem, scale, zero_point, on_cpu=False), blocks.width, straddles=False)
            sums = Sums()

            lanes.fetch_channel(channel)
            sweep(blocks, grad_out, input, grad_input, lanes, sums, channel, split * blocks.span + thread, True)
            sums.reduce_block(thread, threads, threads)
            if thread == 0:
                if merges:
                    for field in T.unroll(2):
                        pairs[index, field] = sums.values[0, field]
                else:
                    record(sums, channel, grad_scale, grad_zero_point, grad_factor)

        if merges:
            merge(blocks, pairs, grad_scale, grad_zero_point, grad_factor)

    return main
