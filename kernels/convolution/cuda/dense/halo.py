"""The `halo` strategy: persistent blocks keep their weights in shared memory, and read each patch of the source once.

A patch is what a tile of the result reads: the tile and a halo around it. With a stride of 1, a tap is only a shift of
the address in the patch, so all taps share one copy. This wins on large images whose weights fit in shared memory.
"""

from typing import NamedTuple

import tilelang.language as T

from autotune import Device, Workload

from ....pieces.signatures import ABSENT, tensor
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer, Expr, Index, PrimFunc
from .halo_configs import Halo, halo_of
from .limits import BLOCK
from .memory import Values, elements, flat, kept, load, or_zero, store
from .patches import Stream, advance, request
from .warps import Accumulators, Fragments

_MOST_UNROLLED = 48  # steps of 16 channels, over all taps


def halo(workload: Workload, device: Device, width: int, channels: int, strip: int, warps: int) -> PrimFunc:
    """A block computes `channels` of the result, in tiles `width` pixels wide. A warp has `strip` rows of 16 pixels."""
    plan = halo_of(workload, width, channels, strip, warps)
    tiles, problem = plan.tiles, plan.tiles.problem
    teams = plan.teams(device)  # the blocks of a team share a tile, and have different channels

    @T.prim_func
    def main(
        source: tensor(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: tensor(problem.weight),  # (K, C, R, S)
        bias: tensor(problem.bias),  # (K,)
        result: tensor(problem.result),  # out (N, K, P, Q), or grad_input
    ) -> None:
        source, weight, bias, result = flat(source, weight, bias, result)

        with T.Kernel(teams * plan.parts, threads=plan.threads) as index:
            T.annotate_min_blocks_per_sm(plan.resident(device))
            team = index // plan.parts
            own = _share_of(plan, index % plan.parts, T.get_thread_binding())
            patches = Stream(tiles, plan.patch, source, 0, own.thread, plan.threads, plan.room)
            weights = T.alloc_shared((channels * plan.weight_pitch,), problem.dtype)
            # A block of sums is 16 pixels of a row by 16 channels. Its columns are what is contiguous in the result.
            sums = Accumulators(strip * plan.groups, own.thread)

            request([patches], team, 0)  # the first patch travels while the weights are rearranged
            _load_weights(plan, own, weight, weights)

            for turn in T.unroll(ceil_div(tiles.count, teams), unroll_factor=1):
                tile = turn * teams + team
                if tile < tiles.count:
                    for block in T.unroll(sums.count):
                        for element in T.unroll(8):
                            sums.values[block * 8 + element] = _bias_of(plan, own, bias, sums, block, element)
                    advance([patches], tile + teams, turn)
                    _multiply(plan, own, patches, turn, weights, sums)
                    if problem.channels_last:
                        _write_pixels(plan, own, sums, result, tile)
                    else:
                        _write_planes(plan, own, sums, patches.shared, result, tile)

    return main


class _Share(NamedTuple):
    """A thread, its block's first channel of the result, and its warp's corner in each tile."""

    thread: Expr
    first_channel: Index
    top: Index
    left: Index


def _share_of(plan: Halo, part: Index, thread: Expr) -> _Share:
    warp, across = thread // WARP, plan.tiles.width // BLOCK
    return _Share(thread, part * plan.channels, warp // across * plan.strip, warp % across * BLOCK)


def _shuffled(plan: Halo, slot: Expr) -> Expr:
    """If channels are last, swaps a channel and its column, so that a lane's sums are 8 neighbouring channels."""
    if not plan.tiles.problem.channels_last:
        return slot
    return slot // 32 * 32 + slot % 8 // 2 * 8 + slot % 32 // 8 * 2 + slot % 2


@T.macro
def _load_weights(plan: Halo, own: _Share, weight: Buffer, weights: Buffer) -> None:
    """A row for each channel of the result, which has the source's channels for one tap after another."""
    (source, result), depth = plan.tiles.sides, plan.patch.channels
    result_step, source_step, taps = plan.weight_steps
    for step in T.unroll(plan.channels * depth // plan.threads, unroll_factor=ceil_div(36, len(taps))):
        item = step * plan.threads + own.thread
        # Neighbouring threads read whichever channels are nearer in memory.
        row = item // depth if source_step < result_step else item % plan.channels
        column = item % depth if source_step < result_step else item // plan.channels
        inside = T.And(own.first_channel + row < result.channels, column < source.channels)
        start = kept((own.first_channel + row) * result_step + column * source_step)
        target = kept(_shuffled(plan, row) * plan.weight_pitch + column)
        for tap, offset in enumerate(taps):
            weights[target + tap * depth] = or_zero(inside, weight[start + offset])


def _bias_of(plan: Halo, own: _Share, bias: Buffer, sums: Accumulators, block: Expr, element: Expr) -> Expr:
    if bias is ABSENT:
        return T.float32(0)
    problem = plan.tiles.problem
    slot = block % plan.groups * BLOCK + (sums.column(element) if problem.channels_last else sums.row(element))
    channel = own.first_channel + _shuffled(plan, slot)
    return T.cast(or_zero(channel < problem.out_channels, bias[channel]), "float32")


@T.macro
def _multiply(plan: Halo, own: _Share, patches: Stream, turn: Expr, weights: Buffer, sums: Accumulators) -> None:
    """A row of the patch is loaded into registers once for all the taps of a column of the kernel."""
    patch, problem = plan.patch, plan.tiles.problem
    (down, across), dilation = problem.kernel, problem.dilation
    rows, parts = plan.strip + plan.tiles.reach[0], patch.channels // BLOCK
    pixels = Fragments(problem.dtype, rows, problem.channels_last, patch.pitch)
    filters = Fragments(problem.dtype, plan.groups, not problem.channels_last, plan.weight_pitch)
    pixel_start = kept(patches.at(turn, own.top, own.left) + pixels.lane_start(sums.lane))
    filter_start = kept(filters.lane_start(sums.lane))
    for part in T.unroll(parts, unroll_factor=parts if parts * down * across <= _MOST_UNROLLED else 1):
        for tap_x in T.unroll(across):
            for row in T.unroll(rows):
                shift = pixels.at(row * patch.width + tap_x * dilation[1], part * BLOCK)
                pixels.load(row, patches.shared, pixel_start + shift)
            for tap_y in T.unroll(down):
                for group in T.unroll(plan.groups):
                    depth = (tap_y * across + tap_x) * patch.channels + part * BLOCK
                    filters.load(group, weights, filter_start + filters.at(group * BLOCK, depth))
                for block in T.unroll(sums.count):
                    row, group = block // plan.groups + tap_y * dilation[0], block % plan.groups
                    if problem.channels_last:
                        sums.multiply(block, pixels, row, filters, group)
                    else:
                        sums.multiply(block, filters, group, pixels, row)


@T.macro
def _write_pixels(plan: Halo, own: _Share, sums: Accumulators, result: Buffer, tile: Expr) -> None:
    """Straight from registers: thanks to the shuffled weights, a lane has 16 adjacent bytes of a pixel."""
    lane = sums.lane
    for row in T.unroll(plan.strip):
        for half in T.unroll(2):
            for run in T.unroll(plan.groups // 2):
                channel, y, x = run * 32 + lane % 4 * 8, own.top + row, own.left + half * 8 + lane // 4
                _write(plan, own, result, tile, channel, y, x, _eight_channels(sums, row * plan.groups + run * 2, half))


def _eight_channels(sums: Accumulators, block: Expr, half: Expr) -> Values:
    return lambda index: sums.values[block * 8 + index // 2 * 4 + half * 2 + index % 2]


@T.macro
def _write_planes(plan: Halo, own: _Share, sums: Accumulators, staged: Buffer, result: Buffer, tile: Expr) -> None:
    """Through shared memory, so that each warp writes whole runs of a row."""
    vector, width = plan.tiles.sides[1].vector, plan.tiles.width
    places = plan.tiles.height * width // vector
    across = min(places, plan.threads)
    T.sync_threads()
    for pair in T.unroll(sums.count * 4):
        store(staged, _in_planes(plan, own, sums, pair // 4, pair % 4 * 2) // 2, 2, elements(sums.values, pair * 2))
    T.sync_threads()
    for step in T.unroll(places // across):
        pixel = (step * across + own.thread % across) * vector
        for turn in T.unroll(plan.channels * across // plan.threads):
            channel = turn * (plan.threads // across) + own.thread // across
            run = load(staged, (channel * plan.result_pitch + pixel) // vector, vector)
            _write(plan, own, result, tile, channel, pixel // width, pixel % width, elements(run))


def _in_planes(plan: Halo, own: _Share, sums: Accumulators, block: Expr, element: Expr) -> Expr:
    """Where one of this lane's sums is staged."""
    channel = block % plan.groups * BLOCK + sums.row(element)
    pixel = (own.top + block // plan.groups) * plan.tiles.width + own.left + sums.column(element)
    return channel * plan.result_pitch + pixel


@T.macro
def _write(
    plan: Halo, own: _Share, result: Buffer, tile: Expr, channel: Index, y: Index, x: Index, values: Values
) -> None:
    """One vector, unless it is past an edge. Offsets count vectors, so that TileLang can see that they are aligned."""
    images, wide = plan.tiles.sides[1], plan.tiles.index_dtype
    image, top, left = plan.tiles.corner(tile)
    shift = images.vector.bit_length() - 1
    origin = kept(images.offset(kept(image, wide), own.first_channel, top, left) >> shift, wide)
    inside = T.And(top + y < images.size[0], left + x < images.size[1])
    if T.And(inside, own.first_channel + channel < images.channels):
        onward = images.offset(0, kept(channel, wide), kept(y, wide), x) >> shift
        store(result, origin + onward, images.vector, values)
