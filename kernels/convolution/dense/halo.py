"""The `halo` strategy, for a stride of 1: persistent blocks keep their weights, and read each input patch once."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import Buffers
from ...sizes import WARP, ceil_div
from .halo_geometry import Halo, halo_of
from .limits import BLOCK
from .memory import flat_program, kept, load, or_zero, store
from .patches import Stream, advance, request
from .product import strides_of
from .warps import Accumulators, Fragments

_MOST_UNROLLED = 48  # steps of 16 channels, over all taps


class Block:
    """A block of sums is 16 pixels of a row by 16 channels. Its columns are whichever is contiguous in the result."""

    def __init__(self, halo: Halo, buffers: Buffers, part: Any, thread: Any) -> None:
        self.halo, self.buffers, self.thread, self.tiles = halo, buffers, thread, halo.tiles
        self.problem, (self.source, self.result) = halo.tiles.problem, halo.tiles.sides
        self.last, self.first_channel = self.problem.channels_last, part * halo.channels
        self.stream = Stream(self.tiles, halo.patch, buffers, 0, thread, halo.threads, halo.room)
        self.weights = T.alloc_shared((halo.channels * halo.weight_pitch,), self.problem.dtype)
        self.groups = halo.channels // BLOCK
        self.sums = Accumulators(halo.strip * self.groups, thread)
        warp, across = thread // WARP, self.tiles.width // BLOCK
        self.top, self.left = warp // across * halo.strip, warp % across * BLOCK

    def _shuffled(self, slot: Any) -> Any:
        """Swaps a channel and its column, so that a lane's sums are 8 neighbouring channels."""
        return slot // 32 * 32 + slot % 8 // 2 * 8 + slot % 32 // 8 * 2 + slot % 2 if self.last else slot

    def _weight_steps(self) -> tuple[int, int, list[int]]:
        """From one result channel to the next, likewise for the source, and each tap's offset."""
        out, into, down, across = strides_of(self.problem.tensors["weight"])
        taps = [y * down + x * across for y in range(self.problem.kernel[0]) for x in range(self.problem.kernel[1])]
        return (into, out, taps[::-1]) if self.problem.direction == "input" else (out, into, taps)

    @inline
    def load_weights(self) -> None:
        halo, depth = self.halo, self.halo.patch.channels
        result_step, source_step, taps = self._weight_steps()
        for step in T.unroll(halo.channels * depth // halo.threads, unroll_factor=ceil_div(36, len(taps))):
            item = step * halo.threads + self.thread
            own = item // depth if source_step < result_step else item % halo.channels
            other = item % depth if source_step < result_step else item // halo.channels
            inside = T.And(self.first_channel + own < self.result.channels, other < self.source.channels)
            source = kept((self.first_channel + own) * result_step + other * source_step)
            target = kept(self._shuffled(own) * halo.weight_pitch + other)
            for tap, offset in enumerate(taps):
                self.weights[target + tap * depth] = or_zero(inside, self.buffers["weight"][source + offset])

    def initial(self, block: Any, element: Any) -> Any:
        if not self.problem.bias:
            return T.float32(0)
        slot = block % self.groups * BLOCK + (self.sums.column if self.last else self.sums.row)(element)
        channel = self.first_channel + self._shuffled(slot)
        return T.cast(or_zero(channel < self.result.channels, self.buffers["bias"][channel]), "float32")

    @inline
    def multiply(self, turn: Any) -> None:
        """A row of the patch is loaded once for all the taps of a column of the kernel."""
        halo, patch, dtype = self.halo, self.halo.patch, self.problem.dtype
        (down, across), dilation = self.problem.kernel, self.problem.dilation
        rows, parts = halo.strip + self.tiles.reach[0], patch.channels // BLOCK
        pixels = Fragments(dtype, rows, self.last, patch.pitch)
        weights = Fragments(dtype, self.groups, not self.last, halo.weight_pitch)
        pixel_start = kept(self.stream.at(turn, self.top, self.left) + pixels.lane_start(self.sums.lane))
        weight_start = kept(weights.lane_start(self.sums.lane))
        for part in T.unroll(parts, unroll_factor=parts if parts * down * across <= _MOST_UNROLLED else 1):
            for tap_x in T.unroll(across):
                for row in T.unroll(rows):
                    shift = pixels.at(row * patch.width + tap_x * dilation[1], part * BLOCK)
                    pixels.load(row, self.stream.shared, pixel_start + shift)
                for tap_y in T.unroll(down):
                    for group in T.unroll(self.groups):
                        depth = (tap_y * across + tap_x) * patch.channels + part * BLOCK
                        weights.load(group, self.weights, weight_start + weights.at(group * BLOCK, depth))
                    for block in T.unroll(self.sums.count):
                        row, group = block // self.groups + tap_y * dilation[0], block % self.groups
                        if self.last:
                            self.sums.multiply(block, pixels, row, weights, group)
                        else:
                            self.sums.multiply(block, weights, group, pixels, row)

    @inline
    def _write(self, tile: Any, channel: Any, y: Any, x: Any, value: Any) -> None:
        result, wide = self.result, self.tiles.index_dtype
        image, top, left = self.tiles.corner(tile)
        shift = result.vector.bit_length() - 1
        origin = kept(result.offset(kept(image, wide), self.first_channel, top, left) >> shift, wide)
        inside = T.And(top + y < result.size[0], left + x < result.size[1])
        if T.And(inside, self.first_channel + channel < result.channels):
            onward = result.offset(0, kept(channel, wide), kept(y, wide), x) >> shift
            store(self.buffers[result.name], origin + onward, result.vector, value)

    def _eight_channels(self, block: Any, half: Any) -> Any:
        return lambda index: self.sums.values[block * 8 + index // 2 * 4 + half * 2 + index % 2]

    @inline
    def write_pixels(self, tile: Any) -> None:
        lane = self.sums.lane
        for row in T.unroll(self.halo.strip):
            for half in T.unroll(2):
                for run in T.unroll(self.groups // 2):
                    values = self._eight_channels(row * self.groups + run * 2, half)
                    self._write(tile, run * 32 + lane % 4 * 8, self.top + row, self.left + half * 8 + lane // 4, values)

    def _stage(self, pair: Any) -> None:
        block, element = pair // 4, pair % 4 * 2
        channel = block % self.groups * BLOCK + self.sums.row(element)
        pixel = (self.top + block // self.groups) * self.tiles.width + self.left + self.sums.column(element)
        vector = (channel * self.halo.result_pitch + pixel) // 2
        store(self.stream.shared, vector, 2, lambda index: self.sums.values[pair * 2 + index])

    @inline
    def write_planes(self, tile: Any) -> None:
        """Through shared memory, so that each warp writes whole runs of a row."""
        halo, vector, width = self.halo, self.result.vector, self.tiles.width
        places = self.tiles.height * width // vector
        across = min(places, halo.threads)
        T.sync_threads()
        for pair in T.unroll(self.sums.count * 4):
            self._stage(pair)
        T.sync_threads()
        for step in T.unroll(places // across):
            pixel = (step * across + self.thread % across) * vector
            for turn in T.unroll(halo.channels * across // halo.threads):
                channel = turn * (halo.threads // across) + self.thread // across
                values = load(self.stream.shared, (channel * halo.result_pitch + pixel) // vector, vector)
                self._write(tile, channel, pixel // width, pixel % width, values.__getitem__)


@T.macro
def _launch(halo: Halo, buffers: Buffers, teams: int, resident: int) -> None:
    with T.Kernel(teams * halo.parts, threads=halo.threads) as index:
        T.annotate_min_blocks_per_sm(resident)
        team = index // halo.parts
        block = Block(halo, buffers, index % halo.parts, T.get_thread_binding())
        request([block.stream], team, 0)
        block.load_weights()
        for turn in T.unroll(ceil_div(halo.tiles.count, teams), unroll_factor=1):
            tile = turn * teams + team
            if tile < halo.tiles.count:
                block.sums.fill(block.initial)
                advance([block.stream], tile + teams, turn)
                block.multiply(turn)
                if block.last:
                    block.write_pixels(tile)
                else:
                    block.write_planes(tile)


def halo(workload: Any, device: Any, width: int, channels: int, strip: int, warps: int) -> Any:
    plan = halo_of(workload, width, channels, strip, warps)
    teams, resident = plan.teams(device), plan.resident(device)
    return flat_program(plan.tiles.problem.tensors, lambda buffers: _launch(plan, buffers, teams, resident))
