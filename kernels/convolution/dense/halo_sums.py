"""The `halo_sums` strategy, for weight gradients with a stride of 1.

Persistent blocks keep the sums of every tap in registers while they pass over their tiles. A second launch adds them.
"""

import math
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.program import Buffers
from ...sizes import WARP, ceil_div
from .halo_sums_geometry import HaloSums, sums_of
from .limits import BLOCK
from .memory import flat_program, kept, store
from .merge import merge
from .patches import Stream, advance, request
from .warps import Accumulators, Fragments


class Block:
    """Rows are output channels, columns are input channels, and the depth is 16 pixels of a row."""

    def __init__(self, plan: HaloSums, buffers: Buffers, part: Any, thread: Any) -> None:
        self.plan, self.tiles, self.problem = plan, plan.tiles, plan.tiles.problem
        self.first_in, self.first_out = part % plan.parts[1] * plan.ins, part // plan.parts[1] * plan.outs
        self.streams = [
            Stream(plan.tiles, patch, buffers, first, thread, plan.threads)
            for patch, first in zip(plan.patches, (self.first_in, self.first_out), strict=True)
        ]
        warp, across = thread // WARP, plan.ins // BLOCK
        self.own_out, self.own_in = warp // across * 2 * BLOCK, warp % across * BLOCK
        self.sums = Accumulators(2 * plan.tiles.taps, thread)

    @inline
    def multiply(self, turn: Any) -> None:
        """A row of the input is loaded once for all the rows of `grad_out` that it meets."""
        (input, grad_out), height, lane = self.streams, self.tiles.height, self.sums.lane
        (down, across), dilation = self.problem.kernel, self.problem.dilation
        gradients = Fragments(self.problem.dtype, 2 * height, True, grad_out.patch.pitch, True)
        inputs = Fragments(self.problem.dtype, across, False, input.patch.pitch, True)
        for strip in T.unroll(self.tiles.width // BLOCK, unroll_factor=1):
            gradient_start = kept(grad_out.at(turn, 0, strip * BLOCK) + self.own_out + gradients.lane_start(lane))
            input_start = kept(input.at(turn, 0, strip * BLOCK) + self.own_in + inputs.lane_start(lane))
            for y in tuple(range(height + self.tiles.reach[0])):
                if y < height:
                    for half in T.unroll(2):
                        shift = gradients.at(half * BLOCK, y * grad_out.patch.width)
                        gradients.load(2 * y + half, grad_out.shared, gradient_start + shift)
                for tap_x in T.unroll(across):
                    shift = inputs.at(0, y * input.patch.width + tap_x * dilation[1])
                    inputs.load(tap_x, input.shared, input_start + shift)
                for tap_y in tuple(range(down)):
                    if 0 <= y - tap_y * dilation[0] < height:
                        for block in T.unroll(2 * across):
                            slot = 2 * (y - tap_y * dilation[0]) + block % 2
                            self.sums.multiply(2 * across * tap_y + block, gradients, slot, inputs, block // 2)

    @inline
    def write(self, partials: Any, team: Any) -> None:
        """As a channels-last weight, in which a lane's pair of sums is adjacent."""
        outs, ins, taps = self.problem.out_channels, self.problem.in_channels, self.tiles.taps
        width = math.gcd(ins, 2)
        for vector in T.unroll(self.sums.count * 8 // width):
            block, element = vector * width // 8, vector * width % 8
            out = self.first_out + self.own_out + block % 2 * BLOCK + self.sums.row(element)
            into = self.first_in + self.own_in + self.sums.column(element)
            if T.And(out < outs, into < ins):
                target = ((team * outs + out) * taps + block // 2) * (ins // width) + into // width
                self._put(partials, target, vector, width)

    def _put(self, partials: Any, target: Any, vector: Any, width: int) -> None:
        store(partials, target, width, lambda index: self.sums.values[vector * width + index])


@T.macro
def _launch(plan: HaloSums, buffers: Buffers, teams: int, resident: int) -> None:
    parts, taps, ins = math.prod(plan.parts), plan.tiles.taps, plan.tiles.problem.in_channels
    with T.Kernel(teams * parts, threads=plan.threads) as index:
        T.annotate_min_blocks_per_sm(resident)
        team = index // parts
        block = Block(plan, buffers, index % parts, T.get_thread_binding())
        request(block.streams, team, 0)
        block.sums.fill(lambda block, element: T.float32(0))
        for turn in T.unroll(ceil_div(plan.tiles.count, teams), unroll_factor=1):
            tile = turn * teams + team
            if tile < plan.tiles.count:
                advance(block.streams, tile + teams, turn)
                block.multiply(turn)
        block.write(buffers["partials"], team)
    planar = lambda at: (at // (taps * ins) * ins + at % ins) * taps + at // ins % taps  # noqa: E731
    place = None if plan.tiles.problem.weight_channels_last else planar
    merge(buffers["partials"], teams, buffers["grad_weight"], plan.weights, place)


def halo_sums(workload: Any, device: Any, height: int, width: int, outs: int, ins: int) -> Any:
    plan = sums_of(workload, height, width, outs, ins)
    teams, resident = plan.teams(device), plan.resident(device)
    tensors = plan.tiles.problem.tensors | {"partials": TensorSpec((teams * plan.weights,), "float32")}
    return flat_program(tensors, lambda buffers: _launch(plan, buffers, teams, resident))
