"""The `depthwise_window` strategy: a thread walks down the source, with its weights and open results in registers.

A row of the source reaches several rows of the result, which wait in a `ring` of registers until their last tap. So
each element is loaded and converted once in a thread. Threads share the edges of their windows through the L1 cache,
and need neither shared memory nor barriers.
"""

import math
from typing import NamedTuple

import tilelang.language as T

from autotune import TensorSpec, Workload

from ....pieces.buffers import alias, opaque, widened_if, zeros
from ....pieces.signatures import ABSENT, tensor
from ....pieces.sizes import ceil_div
from ....pieces.types import Buffer, Expr, Index, PrimFunc
from ....pieces.vectors import Vectors
from ..sums import magnitude
from .configs import Teams, Walk
from .rows import Images, Rows, Stream, all_of, coordinates
from .stencil import WIDEST_ACCESS, Stencil, digits
from .totals import add_up, merge


def window(
    workload: Workload, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool
) -> PrimFunc:
    """The forward pass or the input's gradient. `Walk` says what the knobs mean."""
    stencil = Stencil.of(workload)
    walk = Walk(stencil, threads, channels, columns, rows, steps, prefetch)
    problem, down, count = stencil.problem, stencil.down, walk.chunks * walk.places

    @T.prim_func
    def main(
        source: tensor(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: tensor(problem.weight),  # (K, 1, R, S)
        bias: tensor(problem.bias),  # (K,)
        result: tensor(problem.result),  # out (N, K, P, Q), or grad_input
    ) -> None:
        with T.Kernel(ceil_div(count, threads), threads=threads) as block:
            index = widened_if(stencil.is_large, block) * threads + T.get_thread_binding()
            if index < count:
                chunk, place = _chunk_and_place(walk, index)
                own = _strip_of(walk, chunk, place)
                sources = Rows(source, walk.source, own.image, own.source_channel, own.tile)
                results = Rows(result, walk.result, own.image, own.result_channel, own.tile)
                stream = Stream(sources, walk, own.first_step, down.stride, down.lead)
                ring = T.alloc_local((down.open_results, walk.tile, walk.result.channels), "float32")

                # Every load that can start does so before the first product.
                earlier = stream.before(down.lag) if down.lag else None
                stream.begin()
                weights = _load_chunk(walk, weight, problem.weight, chunk)
                biases = None if bias is ABSENT else _load_chunk(walk, bias, problem.bias, chunk)
                _open_rows(ring, down.open_results, biases)

                if down.lag:  # the rows above the strip reach into it
                    for step in T.unroll(down.lag):
                        _multiply(walk, sources, earlier, step, weights, ring)
                        _open_rows(ring, down.spread, biases)

                for turn in T.serial(walk.turns):
                    stream.fetch(turn)
                    for step in T.unroll(steps):
                        _multiply(walk, sources, stream.current, step, weights, ring)
                        for slot in T.unroll(down.spread):  # the rows that have had their last tap
                            row = (own.first_step + turn * steps + step) * down.spread + slot
                            results.store(row, ring, slot)
                        _open_rows(ring, down.spread, biases)

    return main


def weight_gradient(
    workload: Workload, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool
) -> PrimFunc:
    """The same walk, but the ring holds rows of `grad_out`, and the weights' registers hold the sums."""
    stencil = Stencil.of(workload)
    walk = Walk(stencil, threads, channels, columns, rows, steps, prefetch)
    problem, down, count = stencil.problem, stencil.down, stencil.problem.weight.numel
    teams = Teams.of(walk.chunks, threads, problem.channels_last)
    splits = ceil_div(walk.places, teams.depth)  # the blocks that share a chunk
    is_large = stencil.is_large or splits * count >= 2**30

    @T.prim_func
    def main(
        grad_out: tensor(problem.out),  # (N, K, P, Q)
        input: tensor(problem.input),  # (N, C, H, W)
        grad_weight: tensor(problem.weight),  # (K, 1, R, S)
        partials: T.Tensor((splits, count), "float32") if splits > 1 else ABSENT,
    ) -> None:
        totals = alias(grad_weight, (1, count), problem.dtype)

        with T.Kernel(teams.groups * splits, threads=teams.threads) as block:
            thread, index = T.get_thread_binding(), widened_if(is_large, block)
            first, split = index % teams.groups * teams.group, index // teams.groups
            sums = zeros(count // walk.chunks, "float32")
            if first + thread % teams.group < walk.chunks:
                chunk, place = first + thread % teams.group, split * teams.depth + thread // teams.group
                if place < walk.places:
                    own = _strip_of(walk, chunk, place)
                    inputs = Rows(input, walk.source, own.image, own.source_channel, own.tile)
                    gradients = Rows(grad_out, walk.result, own.image, own.result_channel, own.tile)
                    input_stream = Stream(inputs, walk, own.first_step, down.stride, down.lead)
                    ring = T.alloc_local((down.open_results, walk.tile, walk.result.channels), "float32")
                    gradient_stream = Stream(gradients, walk, own.first_step, 1, down.lag)

                    earlier = gradient_stream.before(down.lag) if down.lag else None
                    gradient_stream.begin()
                    input_stream.begin()
                    _open_rows(ring, down.lag + 1, None)
                    if down.lag:
                        for step in T.unroll(down.lag):
                            _enter_row(ring, gradients, earlier, step)

                    for turn in T.serial(walk.turns):
                        gradient_stream.fetch(turn)
                        input_stream.fetch(turn)
                        for step in T.unroll(steps):
                            _enter_row(ring, gradients, gradient_stream.current, step)
                            _multiply(walk, inputs, input_stream.current, step, sums, ring)
            # Out here, where nvcc does not let it change the loop above. A thread with no strip has only zeros.
            if T.isnan(magnitude(sums)):
                strip = _strip_of(walk, first + thread % teams.group, split * teams.depth + thread // teams.group)
                _redo_nans(walk, grad_out, input, strip, sums)
            add_up(teams, sums, partials if splits > 1 else totals, split, first)

        if splits > 1:
            merge(partials, totals, is_large)

    return main


def _chunk_and_place(walk: Walk, index: Expr) -> tuple[Index, Index]:
    """A thread's channels, and its number among the threads that have them. Adjacent threads are adjacent in memory."""
    if walk.stencil.problem.channels_last:
        return index % walk.chunks, index // walk.chunks
    in_plane = walk.tiles * walk.strips
    part, chunk, image = digits(index, in_plane, walk.chunks)
    return chunk, image * in_plane + part


class _Strip(NamedTuple):
    """What one thread walks down."""

    image: Expr
    source_channel: Expr
    result_channel: Expr
    tile: Expr  # of columns
    first_step: Expr


def _strip_of(walk: Walk, chunk: Index, place: Index) -> _Strip:
    stencil = walk.stencil
    chunk, tile, strip, image = coordinates(stencil.is_large, [chunk, *digits(place, walk.tiles, walk.strips)])
    channels = (chunk // (stencil.multiplier // walk.fan) * walk.channels, chunk * walk.outputs)
    source, result = channels[::-1] if stencil.transposed else channels
    return _Strip(image, source, result, tile, strip * (walk.turns * walk.steps) + walk.route.start)


@T.macro
def _load_chunk(walk: Walk, parameter: Buffer, spec: TensorSpec, chunk: Index) -> Buffer:
    """A chunk's weights or biases, as float32."""
    count = spec.numel // walk.chunks
    width = math.gcd(WIDEST_ACCESS // spec.itemsize, count)
    vectors = Vectors(parameter, spec, width)
    loaded, values = vectors.registers(count // width), T.alloc_local((count,), "float32")
    for vector in T.unroll(count // width):
        vectors.load(loaded, vector, chunk * (count // width) + vector)
        for lane in T.unroll(width):
            values[vector * width + lane] = vectors.element(loaded, vector, lane)
    return values


@T.macro
def _multiply(walk: Walk, sources: Rows, registers: Buffer, step: Expr, weights: Buffer, ring: Buffer) -> None:
    """All products of a step. They add to the ring or, for the weight's gradient, to `weights`.

    Every loop is unrolled, so the tests and indices are constants, and only the multiply-adds remain.
    """
    stencil, down, across = walk.stencil, walk.stencil.down, walk.stencil.across
    for taken, tap_y, slot in down.links:
        for tap_x in T.unroll(across.taps):
            for column in T.unroll(walk.tile):
                position = across.position(column, tap_x) - walk.source.origin * across.spread
                if position % across.spread == 0:
                    for output in T.unroll(walk.outputs):
                        channel = output // walk.fan  # the input channel that feeds this output channel
                        source, result = (output, channel) if stencil.transposed else (channel, output)
                        held = step * down.stride + taken
                        value = sources.element(registers, held, position // across.spread, source)
                        entry = output * stencil.taps + stencil.tap(tap_y, tap_x)
                        if stencil.problem.direction == "weight":
                            weights[entry] += value * ring[slot, column, result]
                        else:
                            ring[slot, column, result] += value * weights[entry]


@T.macro
def _open_rows(ring: Buffer, count: int, biases: "Buffer | None") -> None:
    """Drops the ring's first `count` rows, and adds as many, which start from the bias."""
    slots, columns, channels = ring.shape
    for slot in T.unroll(slots):
        for column in T.unroll(columns):
            for channel in T.unroll(channels):
                if slot < slots - count:
                    ring[slot, column, channel] = ring[slot + count, column, channel]
                else:
                    ring[slot, column, channel] = T.float32(0) if biases is None else biases[channel]


@T.macro
def _enter_row(ring: Buffer, gradients: Rows, registers: Buffer, step: Expr) -> None:
    """Drops the ring's first row, and adds a loaded one."""
    slots, columns, channels = ring.shape
    for slot in T.unroll(slots):
        for column in T.unroll(columns):
            for channel in T.unroll(channels):
                if slot < slots - 1:
                    ring[slot, column, channel] = ring[slot + 1, column, channel]
                else:
                    ring[slot, column, channel] = gradients.element(registers, step, column, channel)


@T.macro
def _redo_nans(walk: Walk, grad_out: Buffer, input: Buffer, own: _Strip, sums: Buffer) -> None:
    """A strip overhangs `grad_out` with zeros, which make NaN of an input that is not finite.

    So a sum that is NaN is taken again without them. A loop any less plain would cost the whole kernel registers.
    """
    count = int(sums.shape[0])
    in_memory = T.alloc_local((count,), "float32")  # an index that varies would put `sums` itself there
    for entry in T.unroll(count):
        in_memory[entry] = sums[entry]
    for entry in T.unroll(count, unroll_factor=1):
        if T.isnan(in_memory[entry]):
            in_memory[entry] = _plain_sum(walk, grad_out, input, own, entry)
    for entry in T.unroll(count):
        sums[entry] = in_memory[entry]


@T.macro
def _plain_sum(walk: Walk, grad_out: Buffer, input: Buffer, own: _Strip, entry: Expr) -> Expr:
    """One of a strip's sums, over the pixels that `grad_out` has. It stops at a NaN, so that many cost little."""
    stencil, down, across = walk.stencil, walk.stencil.down, walk.stencil.across
    inputs, gradients = Images(stencil, input, stencil.problem.input), Images(stencil, grad_out, stencil.problem.out)
    tap_x, tap_y, output = coordinates(stencil.is_large, digits(entry, across.taps, down.taps))
    slot = (down.taps - 1 - tap_y) * down.dilation // down.stride  # of the ring, as in `down.links`
    total, pixels = zeros(1, "float32"), walk.turns * walk.steps * walk.tile
    for pixel in T.unroll(pixels, unroll_factor=1):
        row = opaque(own.first_step + slot + pixel // walk.tile)
        column = opaque(own.tile * walk.tile + pixel % walk.tile)
        if all_of(row >= 0, row < down.result, column < across.result):
            y, x = down.position(row, tap_y), across.position(column, tap_x)
            is_inside = all_of(y >= 0, y < down.source, x >= 0, x < across.source)
            channel = own.source_channel + output // walk.fan
            value = T.if_then_else(is_inside, inputs.read(own.image, channel, y, x), T.float32(0))
            total[0] += value * gradients.read(own.image, own.result_channel + output, row, column)
            if pixels > 1 and T.isnan(total[0]):  # TileLang drops a loop of one turn, but not its `break`
                T.loop_break()
    return total[0]
