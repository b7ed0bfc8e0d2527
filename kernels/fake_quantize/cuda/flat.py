"""The strategy for the ops that sum nothing: the tensor is one run of vectors, and a block takes a tile of it.

These ops run at the speed of memory. So a thread loads 16 bytes at a time, and loads all of its `steps` vectors before
it uses the first. The mask has a bit for each element, so that the backward op reads little besides the gradient.
"""

from typing import NamedTuple

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import alias
from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Index, PrimFunc
from ...pieces.vectors import Vectors
from ..formulas import HELPERS, Formulas, gated
from ..problem import Problem
from ..signatures import FIXED_SIZES, Types, once
from .configs import resident_blocks, vector_width
from .lanes import Lanes


class Grid(NamedTuple):
    """Each of `blocks` blocks takes `turns` tiles. A tile has `steps` vectors of `width` elements for each thread."""

    blocks: Index
    turns: int
    threads: int
    steps: int
    width: int


def flat(workload: Workload, device: Device, threads: int, steps: int, persistent: bool) -> PrimFunc:
    problem = Problem.of(workload)
    width = vector_width(problem, problem.numel)
    tiles = ceil_div(problem.numel, threads * steps * width)
    turns = ceil_div(tiles, resident_blocks(device, threads)) if persistent else 1
    grid = Grid(ceil_div(tiles, turns), turns, threads, steps, width)
    if problem.forward:
        return forward(problem, FIXED_SIZES, grid, straddles=problem.inner % width != 0)
    return backward(problem, FIXED_SIZES, grid)


def forward(problem: Problem, types: Types, grid: Grid, straddles: bool) -> PrimFunc:
    """With `straddles`, one vector may hold elements of several channels."""
    _, turns, threads, steps, width = grid
    vectors = problem.numel // width
    sharing = 8 // width  # neighbouring threads whose bits fill a byte of the mask
    distances = [1 << level for level in range(sharing.bit_length() - 1)]
    has_mask, numbers = not problem.learnable, problem.takes_numbers
    # A thread needs one set of parameters if the tile lies in one channel, or if each step skips whole periods.
    uniform = problem.one_channel or (not problem.generic and problem.inner % (threads * steps * width) == 0)
    periodic = not problem.generic and threads * width % problem.period == 0

    @T.prim_func
    def main(
        input: types.tensor(problem.activations),  # (outer, channels, inner), in the order of memory
        scale: ABSENT if numbers else types.tensor(problem.scale),  # (channels,)
        zero_point: ABSENT if numbers else types.tensor(problem.zero_point),  # (channels,)
        out: types.tensor(problem.activations),
        mask: types.tensor(problem.mask) if has_mask else ABSENT,
        scale_number: T.float32 if numbers else ABSENT,
        zero_point_number: T.float32 if numbers else ABSENT,
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        blocks = once(grid.blocks)
        with T.Kernel(blocks, threads=threads) as block:
            T.import_source(HELPERS)
            thread = T.get_thread_binding()
            inputs, results = Vectors(input, problem.x, width), Vectors(out, problem.x, width)
            mask_bytes: Buffer = alias(mask, problem.mask.shape, "uint8") if has_mask else ABSENT
            loaded = inputs.registers(steps)
            bits = T.alloc_local((steps,), "int32")
            values = T.alloc_local((width,), "float32")
            qparams = (scale_number, zero_point_number) if numbers else (scale, zero_point)
            formulas = Formulas(problem, *qparams, on_cpu=False)
            lanes = Lanes(formulas, width, straddles)

            for turn in T.serial(turns):
                start = (T.cast(turn, problem.index_dtype) * blocks + block) * (threads * steps)
                for step in T.unroll(steps):
                    vector = start + step * threads + thread
                    if vector < vectors:
                        inputs.load(loaded, step, vector)
                if uniform or periodic:
                    lanes.fetch((start if uniform else thread) * width)

                for step in T.unroll(steps):
                    vector = start + step * threads + thread
                    if not (uniform or periodic):
                        lanes.fetch(vector * width)
                    bits[step] = 0
                    if vector < vectors:
                        for lane in T.unroll(width):
                            level = formulas.level(inputs.element(loaded, step, lane), lanes[lane])
                            clamped = formulas.clamp(level)
                            values[lane] = formulas.value(clamped, lanes[lane])
                            bits[step] = bits[step] | T.Select(level == clamped, 1 << lane, 0)
                        results.store(vector, values)
                    if has_mask:
                        # The whole warp must shuffle, even the threads that are past the end.
                        for distance in distances:
                            bits[step] = bits[step] | (T.shfl_xor(bits[step], distance) << (width * distance))
                        if vector % sharing == 0 and vector < vectors:
                            mask_bytes[vector // sharing] = T.cast(bits[step], "uint8")

    return main


def backward(problem: Problem, types: Types, grid: Grid) -> PrimFunc:
    _, turns, threads, steps, width = grid
    vectors, sharing = problem.numel // width, 8 // width

    @T.prim_func
    def main(
        grad_out: types.tensor(problem.activations),
        mask: types.tensor(problem.mask),
        grad_input: types.tensor(problem.activations),
        outer: types.size("outer"),
        channels: types.size("channels"),
        inner: types.size("inner"),
    ) -> None:
        blocks = once(grid.blocks)
        with T.Kernel(blocks, threads=threads) as block:
            T.import_source(HELPERS)
            thread = T.get_thread_binding()
            gradients, results = Vectors(grad_out, problem.x, width), Vectors(grad_input, problem.x, width)
            mask_bytes = alias(mask, problem.mask.shape, "uint8")
            loaded = gradients.registers(steps)
            bits = T.alloc_local((steps,), "int32")
            values = T.alloc_local((width,), "float32")
            T.alloc_local((1, 3), "float32")  # unused, but part of the program by which the shipped winners are keyed

            for turn in T.serial(turns):
                start = (T.cast(turn, problem.index_dtype) * blocks + block) * (threads * steps)
                for step in T.unroll(steps):
                    vector = start + step * threads + thread
                    if vector < vectors:
                        gradients.load(loaded, step, vector)
                        bits[step] = T.cast(mask_bytes[vector // sharing], "int32")

                for step in T.unroll(steps):
                    vector = start + step * threads + thread
                    if vector < vectors:
                        own = bits[step] >> (T.cast(vector % sharing, "int32") * width)
                        for lane in T.unroll(width):
                            values[lane] = gated(gradients.element(loaded, step, lane), own & (1 << lane) != 0)
                        results.store(vector, values)

    return main
