"""A learnable backward op, where a block takes neighbouring channels. It suits planes too short to fill a warp.

The tensor is `outer` rows, in each of which every channel occurs. A thread goes down one column of vectors, so its
lanes keep their channels, and a warp still reads neighbouring addresses. A second launch adds each channel's sums.
"""

import tilelang.language as T

from autotune import TensorSpec, Workload

from ...pieces.buffers import alias
from ...pieces.sizes import ceil_div
from ...pieces.sums import Sums
from ...pieces.types import PrimFunc
from ..formulas import HELPERS, Formulas
from ..problem import gradient_of
from ..signatures import FIXED_SIZES, Types
from .configs import Blocks, blocks_of
from .lanes import Lanes
from .sums import as_grid, merge, sweep


def columns(workload: Workload, threads: int, steps: int, turns: int) -> PrimFunc:
    return backward(blocks_of(workload, threads, steps, turns), FIXED_SIZES)


def backward(blocks: Blocks, types: Types) -> PrimFunc:
    problem, threads, group, width = blocks.problem, blocks.threads, blocks.group, blocks.width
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
        partials: types.tensor(TensorSpec((2 * pair_count,), "float32")),
        grad_factor: T.float32,
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        pairs = alias(partials, (pair_count, 2), "float32")
        with T.Kernel(as_grid(blocks.count), threads=threads) as block:
            T.import_source(HELPERS)
            index, thread = T.cast(block, problem.index_dtype), T.get_thread_binding()
            groups = ceil_div(blocks.run, group)
            split, leftmost = index // groups, index % groups * group
            column = leftmost + thread % group
            lanes = Lanes(Formulas(problem, scale, zero_point, on_cpu=False), width, straddles=True)
            sums = Sums(width)  # a pair for each lane

            lanes.fetch(column * width)
            active = T.And(thread < blocks.depth * group, column < blocks.run)
            first = split * blocks.span + thread // group
            sweep(blocks, grad_out, input, grad_input, lanes, sums, column, first, active)

            # The threads of a column are not neighbours, so they add their sums through shared memory.
            by_thread = T.alloc_shared((2 * width, threads), "float32", scope="shared")
            for slot in T.unroll(2 * width):
                by_thread[slot, thread] = sums.values[slot // 2, slot % 2]
            T.sync_threads()
            total = T.alloc_local((1,), "float32")
            for turn in T.serial(ceil_div(2 * width * group, threads)):
                own, member = (turn * threads + thread) // group, (turn * threads + thread) % group
                if own < 2 * width and leftmost + member < blocks.run:
                    total[0] = 0
                    for row in T.serial(blocks.depth):
                        total[0] += by_thread[own, row * group + member]
                    pairs[((leftmost + member) * width + own // 2) * blocks.splits + split, own % 2] = total[0]

        merge(blocks, pairs, grad_scale, grad_zero_point, grad_factor)

    return main
