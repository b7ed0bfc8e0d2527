"""The `planes` and `columns` strategies, for the learnable backward ops.

A first launch writes the input's gradient and leaves each block's sums in scratch memory. A second one adds them in a
fixed order, so results never vary.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, at_most, generic_program, program
from ..pieces.sums import Sums
from ..pieces.vectors import Vectors
from ..sizes import WARP, ceil_div
from .cuda_geometry import GENERIC_STEPS, GENERIC_THREADS, GENERIC_TURNS, Blocks, blocks_of
from .cuda_lanes import Lanes
from .formulas import HELPERS, gated, scaled_gradients
from .problem import SIZES, Problem, kernel_scalars, kernel_tensors

_MERGED_AT_ONCE = 4


@T.macro
def _sweep(
    blocks: Blocks, buffers: Buffers, lanes: Lanes, sums: Sums, first: Any, active: Any, vector_at: Callable[[Any], Any]
) -> None:
    """This thread's positions, from `first` on."""
    formulas, width = lanes.formulas, blocks.width
    inputs, gradients, results = _vectors(blocks, buffers)
    xs, dys = inputs.registers(blocks.steps), gradients.registers(blocks.steps)
    values = T.alloc_local((width,), "float32")
    sums.clear()
    for turn in T.serial(blocks.turns):
        for step in T.unroll(blocks.steps):
            loaded = first + (turn * blocks.steps + step) * blocks.depth
            if T.And(active, loaded < blocks.positions):
                inputs.load(xs, step, vector_at(loaded))
                gradients.load(dys, step, vector_at(loaded))
        for step in T.unroll(blocks.steps):
            position = first + (turn * blocks.steps + step) * blocks.depth
            if T.And(active, position < blocks.positions):
                for lane in T.unroll(width):
                    x, dy = inputs.element(xs, step, lane), gradients.element(dys, step, lane)
                    level = formulas.level(x, lanes[lane])
                    clamped = formulas.clamp(level)
                    values[lane] = gated(dy, level == clamped)
                    sums.absorb(lane % sums.rows, formulas.terms(x, dy, level, clamped, lanes[lane]))
                results.store(vector_at(position), values)


def _vectors(blocks: Blocks, buffers: Buffers) -> list[Vectors]:
    return [Vectors(buffers[name], blocks.problem.x, blocks.width) for name in ("input", "grad_out", "grad_input")]


@T.macro
def _record(buffers: Buffers, channel: Any, sums: Sums) -> None:
    for name, value in scaled_gradients(buffers, sums[0]).items():
        buffers[name][channel] = T.cast(value, buffers[name].dtype)


@T.macro
def _sum_planes(blocks: Blocks, buffers: Buffers, partials: Any, index: Any, thread: Any) -> None:
    problem = blocks.problem
    channel, split = index // blocks.splits, index % blocks.splits
    lanes, sums = Lanes(problem, buffers, blocks.width, False), Sums()
    lanes.fetch_channel(channel)
    _sweep(blocks, buffers, lanes, sums, split * blocks.span + thread, True, _in_channel(blocks, channel))
    sums.reduce_block(thread, blocks.threads, blocks.threads)
    if thread == 0:
        if partials is None:
            _record(buffers, channel, sums)
        else:
            for field in T.unroll(2):
                partials[index, field] = sums.values[0, field]


def _in_channel(blocks: Blocks, channel: Any) -> Callable[[Any], Any]:
    problem, run = blocks.problem, blocks.run
    if isinstance(problem.outer, int) and problem.outer == 1:
        return lambda position: channel * run + position
    return lambda position: (position // run * problem.channels + channel) * run + position % run


@T.macro
def _sum_columns(blocks: Blocks, buffers: Buffers, partials: Any, index: Any, thread: Any) -> None:
    group, width, groups = blocks.group, blocks.width, ceil_div(blocks.run, blocks.group)
    split, leftmost = index // groups, index % groups * group
    column = leftmost + thread % group
    lanes, sums = Lanes(blocks.problem, buffers, width, True), Sums(width)
    lanes.fetch(column * width)
    active = T.And(thread < blocks.depth * group, column < blocks.run)
    _sweep(blocks, buffers, lanes, sums, split * blocks.span + thread // group, active, _in_column(blocks, column))

    by_thread = T.alloc_shared((2 * width, blocks.threads), "float32", scope="shared")
    for slot in T.unroll(2 * width):
        by_thread[slot, thread] = sums.values[slot // 2, slot % 2]
    T.sync_threads()
    total = T.alloc_local((1,), "float32")
    for turn in T.serial(ceil_div(2 * width * group, blocks.threads)):
        own, member = (turn * blocks.threads + thread) // group, (turn * blocks.threads + thread) % group
        if own < 2 * width and leftmost + member < blocks.run:
            total[0] = 0
            for row in T.serial(blocks.depth):
                total[0] += by_thread[own, row * group + member]
            partials[((leftmost + member) * width + own // 2) * blocks.splits + split, own % 2] = total[0]


def _in_column(blocks: Blocks, column: Any) -> Callable[[Any], Any]:
    return lambda row: row * blocks.run + column


@T.macro
def _merge(blocks: Blocks, buffers: Buffers, partials: Any) -> None:
    problem, count = blocks.problem, blocks.partials
    threads = GENERIC_THREADS if problem.generic else WARP * at_most(ceil_div(count, WARP * _MERGED_AT_ONCE), 32)
    with T.Kernel(_grid(problem.channels), threads=threads) as index:
        thread, channel = T.get_thread_binding(), T.cast(index, problem.index_dtype)
        sums, fetched = Sums(), Sums(_MERGED_AT_ONCE)
        sums.clear()
        for turn in T.serial(ceil_div(count, threads * _MERGED_AT_ONCE)):
            fetched.clear()
            for step in T.unroll(_MERGED_AT_ONCE):
                entry = (turn * _MERGED_AT_ONCE + step) * threads + thread
                if entry < count:
                    for field in T.vectorized(2):
                        fetched.values[step, field] = partials[channel * count + entry, field]
            for step in T.unroll(_MERGED_AT_ONCE):
                sums.absorb(0, fetched[step])
        sums.reduce_block(thread, threads, threads)
        if thread == 0:
            _record(buffers, channel, sums)


def _grid(count: Any) -> Any:
    return count if isinstance(count, int) else T.cast(count, "int32")


@T.macro
def _launch(blocks: Blocks, buffers: Buffers) -> None:
    problem, merges = blocks.problem, "partials" in buffers
    partials = alias(buffers["partials"], (problem.channels * blocks.partials, 2), "float32") if merges else None
    sum_block = _sum_columns if blocks.group else _sum_planes
    with T.Kernel(_grid(blocks.count), threads=blocks.threads) as index:
        T.import_source(HELPERS)
        sum_block(blocks, buffers, partials, T.cast(index, problem.index_dtype), T.get_thread_binding())
    if merges:
        _merge(blocks, buffers, partials)


def planes(workload: Any, threads: int, steps: int, turns: int) -> Any:
    """A block takes part of one channel. If that is all of it, there is no second launch."""
    blocks, tensors = blocks_of(workload, threads, steps, turns), kernel_tensors(workload)
    if blocks.group or blocks.splits > 1:
        tensors["partials"] = TensorSpec((2 * blocks.problem.channels * blocks.partials,), "float32")
    return program(tensors, kernel_scalars(workload), lambda buffers: _launch(blocks, buffers))


def columns(workload: Any, threads: int, steps: int, turns: int) -> Any:
    """A block takes adjacent channels, for planes too short to fill a warp. `blocks_of` tells the two apart."""
    return planes(workload, threads, steps, turns)


def generic(workload: Any, width: int, group: int) -> Any:
    def body(buffers: Buffers) -> None:
        problem = Problem.sized(workload, buffers)
        _launch(Blocks(problem, width, group, GENERIC_THREADS, GENERIC_STEPS, GENERIC_TURNS), buffers)

    tensors = kernel_tensors(workload) | {"partials": TensorSpec((None,), "float32")}
    return generic_program(tensors, kernel_scalars(workload), SIZES, body)
