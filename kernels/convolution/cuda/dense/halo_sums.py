"""The `halo_sums` strategy: the weight's gradient, where `halo` computes the forward pass.

Persistent blocks pass over their tiles with the sums of every tap in registers, so each patch of the input is read
once. A second launch adds the blocks' sums. This wins on large images with a stride of 1 and up to nine taps.
"""

import math
from typing import NamedTuple

import tilelang.language as T

from autotune import Device, Workload

from ....pieces.signatures import tensor
from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Expr, Index, PrimFunc
from ..sums import magnitude
from .halo_configs import HaloSums, sums_of
from .limits import BLOCK
from .memory import elements, flat, kept, store
from .merge import merge
from .patches import Stream, advance, request
from .warps import Accumulators, Fragments


def halo_sums(workload: Workload, device: Device, height: int, width: int, outs: int, ins: int) -> PrimFunc:
    """A block sums for `outs` by `ins` channels, over tiles of `height` by `width` pixels."""
    plan = sums_of(workload, height, width, outs, ins)
    tiles, problem = plan.tiles, plan.tiles.problem
    input_patch, gradient_patch = plan.patches
    teams, parts = plan.teams(device), math.prod(plan.parts)  # a team's blocks share a tile, and differ in channels
    k, c, taps = problem.out_channels, problem.in_channels, tiles.taps
    pair = math.gcd(c, 2)
    overhangs = problem.out_size[0] % height != 0 or problem.out_size[1] % width != 0

    @T.prim_func
    def main(
        grad_out: tensor(problem.out),  # (N, K, P, Q)
        input: tensor(problem.input),  # (N, C, H, W)
        grad_weight: tensor(problem.weight),  # (K, C, R, S)
        partials: T.Tensor((teams * k * taps * c,), "float32"),
    ) -> None:
        grad_out, input, grad_weight, partials = flat(grad_out, input, grad_weight, partials)

        with T.Kernel(teams * parts, threads=plan.threads) as index:
            T.annotate_min_blocks_per_sm(plan.resident(device))
            thread = T.get_thread_binding()
            team = index // parts
            own = _channels_of(plan, index % parts, thread)
            inputs = Stream(tiles, input_patch, input, own.block_in, thread, plan.threads)
            gradients = Stream(tiles, gradient_patch, grad_out, own.block_out, thread, plan.threads)
            # Two blocks of sums for each tap: rows are 32 output channels, and columns are 16 input channels.
            sums = Accumulators(2 * taps, thread)

            request([inputs, gradients], team, 0)
            for block in T.unroll(sums.count):
                for element in T.unroll(8):
                    sums.values[block * 8 + element] = T.float32(0)

            for turn in T.unroll(ceil_div(tiles.count, teams), unroll_factor=1):
                tile = turn * teams + team
                if tile < tiles.count:
                    advance([inputs, gradients], tile + teams, turn)
                    _multiply(plan, own, inputs, gradients, turn, sums)

            # The zeros with which tiles overhang `grad_out` make NaN of an input that is not finite.
            if overhangs and T.syncthreads_or(T.cast(T.isnan(magnitude(sums.values)), "int32")) != 0:
                for element in T.unroll(sums.count * 8):
                    sums.values[element] = T.float32(0)
                for turn in T.unroll(ceil_div(tiles.count, teams), unroll_factor=1):
                    tile = turn * teams + team
                    if tile < tiles.count:
                        request([inputs, gradients], tile, 0)
                        advance([inputs, gradients], tiles.count, 0)  # with no tile ahead, for less code
                        _multiply_inside(plan, own, inputs, gradients, tile, sums)
                        T.sync_threads()

            # Each team leaves a channels-last weight, in which a lane's pair of sums is adjacent.
            for vector in T.unroll(sums.count * 8 // pair):
                block, element = vector * pair // 8, vector * pair % 8
                out = own.block_out + own.warp_out + block % 2 * BLOCK + sums.row(element)
                into = own.block_in + own.warp_in + sums.column(element)
                if T.And(out < k, into < c):
                    target = ((team * k + out) * taps + block // 2) * (c // pair) + into // pair
                    store(partials, target, pair, elements(sums.values, vector * pair))

        merge(partials, teams, grad_weight, k * taps * c, None if problem.weight_channels_last else (taps, c))

    return main


class _Channels(NamedTuple):
    """The block's first output and input channel, and the warp's among the block's."""

    block_out: Index
    block_in: Index
    warp_out: Index
    warp_in: Index


def _channels_of(plan: HaloSums, part: Index, thread: Expr) -> _Channels:
    warp, across = thread // WARP, plan.ins // BLOCK
    block_out, block_in = part // plan.parts[1] * plan.outs, part % plan.parts[1] * plan.ins
    return _Channels(block_out, block_in, warp // across * 2 * BLOCK, warp % across * BLOCK)


@T.macro
def _multiply(
    plan: HaloSums, own: _Channels, inputs: Stream, gradients: Stream, turn: Expr, sums: Accumulators
) -> None:
    """Sums over 16 pixels of a row at a time. A row of the input is loaded once for all the gradients that it meets."""
    tiles, problem, lane = plan.tiles, plan.tiles.problem, sums.lane
    (down, across), dilation = problem.kernel, problem.dilation
    left = Fragments(problem.dtype, 2 * tiles.height, True, gradients.patch.pitch, True)
    right = Fragments(problem.dtype, across, False, inputs.patch.pitch, True)
    for strip in T.unroll(tiles.width // BLOCK, unroll_factor=1):
        left_start = kept(gradients.at(turn, 0, strip * BLOCK) + own.warp_out + left.lane_start(lane))
        right_start = kept(inputs.at(turn, 0, strip * BLOCK) + own.warp_in + right.lane_start(lane))
        for y in tuple(range(tiles.height + tiles.reach[0])):  # a loop over a tuple is unrolled as it is traced
            if y < tiles.height:
                for half in T.unroll(2):
                    shift = left.at(half * BLOCK, y * gradients.patch.width)
                    left.load(2 * y + half, gradients.shared, left_start + shift)
            for tap_x in T.unroll(across):
                shift = right.at(0, y * inputs.patch.width + tap_x * dilation[1])
                right.load(tap_x, inputs.shared, right_start + shift)
            for tap_y in tuple(range(down)):
                if 0 <= y - tap_y * dilation[0] < tiles.height:
                    for block in T.unroll(2 * across):
                        slot = 2 * (y - tap_y * dilation[0]) + block % 2
                        sums.multiply(2 * across * tap_y + block, left, slot, right, block // 2)


@T.macro
def _multiply_inside(
    plan: HaloSums, own: _Channels, inputs: Stream, gradients: Stream, tile: Expr, sums: Accumulators
) -> None:
    """The same products in the same order, a row at a time, but only of the pixels that `grad_out` has."""
    tiles, problem, lane = plan.tiles, plan.tiles.problem, sums.lane
    (height, width), (_, top, first) = problem.out_size, tiles.corner(tile)
    across, dilation = problem.kernel[1], problem.dilation
    rows, columns = kept(height - top), kept(width - first)  # that are left, from the tile's corner on
    left = Fragments(problem.dtype, 2, True, gradients.patch.pitch, True)
    right = Fragments(problem.dtype, 1, False, inputs.patch.pitch, True)
    for piece in T.unroll(tiles.width // BLOCK * tiles.height, unroll_factor=1):
        x, y = piece // tiles.height * BLOCK, piece % tiles.height
        if y < rows:
            left_start = kept(gradients.at(0, y, x) + own.warp_out + left.lane_start(lane))
            right_start = kept(inputs.at(0, y, x) + own.warp_in + right.lane_start(lane))
            for half in T.unroll(2):
                left.load(half, gradients.shared, left_start + left.at(half * BLOCK, 0))
            for tap in T.unroll(tiles.taps):
                shift = right.at(0, tap // across * dilation[0] * inputs.patch.width + tap % across * dilation[1])
                right.load(0, inputs.shared, right_start + shift)
                if width % tiles.width:
                    right.clear_from(0, columns - x, lane)
                for half in T.unroll(2):
                    sums.multiply(2 * tap + half, left, half, right, 0)
