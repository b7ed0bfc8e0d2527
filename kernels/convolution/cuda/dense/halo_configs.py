"""How `halo` and `halo_sums` cut images into tiles, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from autotune import Device, Workload

from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Index
from ...geometry import Pair
from ...problem import Problem, problem_of
from . import gather_configs
from .limits import BLOCK, LARGE, MOST_PARTIALS, power_above

_MOST_REACH, _MOST_SUMMED_TAPS = 8, 9
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


def _rounded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Images:
    channels: int
    size: Pair
    channels_last: bool

    @property
    def vector(self) -> int:
        return math.gcd(8, self.channels if self.channels_last else self.size[1])

    def offset(self, image: Index, channel: Index, y: Index, x: Index) -> Index:
        if self.channels_last:
            return ((image * self.size[0] + y) * self.size[1] + x) * self.channels + channel
        return ((image * self.channels + channel) * self.size[0] + y) * self.size[1] + x


@dataclass(frozen=True)
class Patch:
    """What a tile reads of some images, in shared memory as pixels of `channels`. Sizes are in elements.

    Channels-last images have two such buffers, which take turns. Others arrive as planes, and are transposed into one.
    """

    images: Images
    channels: int
    size: Pair
    padding: Pair

    @property
    def lead(self) -> int:
        """Unused columns on the left, which align the copies."""
        return 0 if self.images.channels_last else -self.padding[1] % self.images.vector

    @property
    def width(self) -> int:
        return _rounded(self.lead + self.size[1], 1 if self.images.channels_last else self.images.vector)

    @property
    def pixels(self) -> int:
        return _rounded(self.size[0] * self.width, 1 if self.images.channels_last else BLOCK)

    @property
    def pitch(self) -> int:
        """An odd number of 16 bytes, so any eight neighbouring pixels cover all banks."""
        return self.channels + 8

    @property
    def plane_pitch(self) -> int:
        return self.pixels + 8

    @property
    def elements(self) -> int:
        return self.pixels * self.pitch

    @property
    def arriving(self) -> int:
        return self.elements if self.images.channels_last else self.channels * self.plane_pitch


@dataclass(frozen=True)
class Tiles:
    """Rectangles of pixels. An input gradient is a convolution of `grad_out` with the taps reversed."""

    problem: Problem
    height: int
    width: int

    @property
    def sides(self) -> tuple[Images, Images]:
        """The images that the taps slide over, and those that are tiled."""
        problem = self.problem
        input = Images(problem.in_channels, problem.in_size, problem.channels_last)
        out = Images(problem.out_channels, problem.out_size, problem.channels_last)
        return (out, input) if problem.direction == "input" else (input, out)

    @property
    def taps(self) -> int:
        return math.prod(self.problem.kernel)

    @property
    def reach(self) -> Pair:
        kernel, dilation = self.problem.kernel, self.problem.dilation
        return (kernel[0] - 1) * dilation[0], (kernel[1] - 1) * dilation[1]

    def patch_of(self, channels: int) -> Patch:
        (down, across), (top, left) = self.reach, self.problem.padding
        padding = (down - top, across - left) if self.problem.direction == "input" else (top, left)
        return Patch(self.sides[0], channels, (self.height + down, self.width + across), padding)

    @property
    def grid(self) -> Pair:
        height, width = self.sides[1].size
        return ceil_div(height, self.height), ceil_div(width, self.width)

    @property
    def count(self) -> int:
        return self.problem.batch * math.prod(self.grid)

    @property
    def index_dtype(self) -> str:
        return "int64" if max(spec.numel for spec in self.problem.tensors.values()) >= LARGE else "int32"

    def corner(self, tile: Index) -> tuple[Index, Index, Index]:
        """Its image, top and left."""
        down, across = self.grid
        return tile // (down * across), tile // across % down * self.height, tile % across * self.width

    @property
    def are_worthwhile(self) -> bool:
        """Whether taps share a patch, and most of the work is real."""
        source, result = self.sides
        filled = math.prod(result.size) / (math.prod(self.grid) * self.height * self.width)
        return self.taps > 1 and filled >= 0.7 and source.channels >= 8

    @property
    def overhangs(self) -> bool:
        height, width = self.sides[1].size
        return self.height > max(power_above(height), 8) or self.width > max(power_above(width), BLOCK)


def _resident_blocks(device: Device, shared_bytes: int, threads: int, registers: int) -> int:
    by_memory = device.shared_bytes_per_unit // (shared_bytes + _RESERVED_BYTES)
    return min(by_memory, device.registers_per_unit // (threads * registers), device.threads_per_unit // threads)


def covers(workload: Workload) -> bool:
    problem = problem_of(workload)
    if not gather_configs.covers(workload) or problem.dtype == "float32":
        return False
    tiles = Tiles(problem, 1, BLOCK)
    if problem.stride != (1, 1) or problem.groups > 1 or max(tiles.reach) > _MOST_REACH:
        return False
    weights = problem.in_channels * problem.out_channels * tiles.taps
    planes = (math.prod(images.size) for images in tiles.sides)
    if max(tiles.count, weights, *planes, *problem.padding) >= LARGE:  # these are counted in int32
        return False
    if problem.direction == "weight" and tiles.taps > _MOST_SUMMED_TAPS:
        return False
    if problem.channels_last:
        return all(images.vector == 8 for images in tiles.sides)
    return all(images.vector > 1 for images in tiles.sides[: 2 if problem.direction == "weight" else 1])


@dataclass(frozen=True)
class Halo:
    """A block keeps the weights of `channels` results. Each warp has a `strip` of rows, 16 pixels wide."""

    tiles: Tiles
    channels: int
    strip: int
    threads: int

    @property
    def patch(self) -> Patch:
        return self.tiles.patch_of(_rounded(self.tiles.sides[0].channels, BLOCK))

    @property
    def groups(self) -> int:
        return self.channels // BLOCK

    @property
    def weight_steps(self) -> tuple[int, int, list[int]]:
        """In the weight: from one channel of the result to the next, likewise for the source, and each tap's offset."""
        problem = self.tiles.problem
        out, into, down, across = problem.weight.element_strides
        taps = [y * down + x * across for y in range(problem.kernel[0]) for x in range(problem.kernel[1])]
        return (into, out, taps[::-1]) if problem.direction == "input" else (out, into, taps)

    @property
    def weight_pitch(self) -> int:
        return self.tiles.taps * self.patch.channels + 8

    @property
    def result_pitch(self) -> int:
        return self.tiles.height * self.tiles.width + 8

    @property
    def room(self) -> int:
        """Planar results leave through the buffer of the transposed patch."""
        return max(self.patch.elements, 0 if self.tiles.problem.channels_last else self.channels * self.result_pitch)

    @property
    def parts(self) -> int:
        return ceil_div(self.tiles.sides[1].channels, self.channels)

    def resident(self, device: Device) -> int:
        shared_bytes = 2 * (self.room + self.patch.arriving + self.channels * self.weight_pitch)
        registers = self.strip * self.channels // 2 + 4 * (self.strip + self.tiles.reach[0]) + 64
        return _resident_blocks(device, shared_bytes, self.threads, registers) if registers < 256 else 0

    def teams(self, device: Device) -> int:
        """Of `parts` blocks each, which share a tile."""
        return min(max(self.resident(device) * device.units // self.parts, 1), self.tiles.count)


def halo_of(workload: Workload, width: int, channels: int, strip: int, warps: int) -> Halo:
    return Halo(Tiles(problem_of(workload), strip * warps * BLOCK // width, width), channels, strip, warps * WARP)


def halo_valid(workload: Workload, device: Device, width: int, channels: int, strip: int, warps: int) -> bool:
    if width < BLOCK or width != power_above(width) or warps not in (4, 8) or width > warps * BLOCK:
        return False
    halo = halo_of(workload, width, channels, strip, warps)
    if strip not in (2, 4, 8) or channels not in (32, 64) or halo.tiles.overhangs:
        return False
    return channels < halo.tiles.sides[1].channels + 32 and halo.resident(device) > 0


def halo_default(workload: Workload, device: Device) -> dict[str, int] | None:
    """The largest warp tile that still fills the card. Planes are read and written faster in long rows."""
    widths = (16,) if problem_of(workload).channels_last else (64, 32, 16)
    sizes = ((64, 4), (32, 4), (32, 2))
    for least, (channels, strip), width in itertools.product((device.units / 2, device.units / 4), sizes, widths):
        if halo_valid(workload, device, width, channels, strip, 4):
            halo = halo_of(workload, width, channels, strip, 4)
            if halo.tiles.are_worthwhile and halo.tiles.count * halo.parts >= least:
                return {"width": width, "channels": channels, "strip": strip, "warps": 4}
    return None


@dataclass(frozen=True)
class HaloSums:
    """A block sums the weight gradient of `outs` by `ins` channels. Each warp has 32 by 16 of them, with all taps."""

    tiles: Tiles
    outs: int
    ins: int

    @property
    def threads(self) -> int:
        return self.outs // (2 * BLOCK) * (self.ins // BLOCK) * WARP

    @property
    def patches(self) -> tuple[Patch, Patch]:
        tiles = self.tiles
        return tiles.patch_of(self.ins), Patch(tiles.sides[1], self.outs, (tiles.height, tiles.width), (0, 0))

    @property
    def parts(self) -> Pair:
        return ceil_div(self.tiles.problem.out_channels, self.outs), ceil_div(self.tiles.problem.in_channels, self.ins)

    @property
    def weights(self) -> int:
        return self.tiles.problem.weight.numel

    def resident(self, device: Device) -> int:
        shared_bytes = 2 * sum(patch.elements + patch.arriving for patch in self.patches)
        return _resident_blocks(device, shared_bytes, self.threads, 16 * self.tiles.taps + 96)

    def teams(self, device: Device) -> int:
        return min(max(self.resident(device) * device.units // math.prod(self.parts), 1), self.tiles.count)


def sums_of(workload: Workload, height: int, width: int, outs: int, ins: int) -> HaloSums:
    return HaloSums(Tiles(problem_of(workload), height, width), outs, ins)


def sums_valid(workload: Workload, device: Device, height: int, width: int, outs: int, ins: int) -> bool:
    if outs not in (32, 64, 128) or ins not in (16, 32, 64) or not 0 < height <= 16 or width < BLOCK or width % BLOCK:
        return False
    sums = sums_of(workload, height, width, outs, ins)
    problem = sums.tiles.problem
    if outs > max(power_above(problem.out_channels), 32) or ins > max(power_above(problem.in_channels), BLOCK):
        return False
    return not sums.tiles.overhangs and sums.resident(device) > 0 and sums.teams(device) * sums.weights <= MOST_PARTIALS


def sums_default(workload: Workload, device: Device) -> dict[str, int] | None:
    shapes = ((4, 32), (8, 16), (4, 16))
    for (outs, ins), (height, width) in itertools.product(((64, 32), (32, 32), (64, 16), (32, 16)), shapes):
        if sums_valid(workload, device, height, width, outs, ins):
            sums = sums_of(workload, height, width, outs, ins)
            if sums.tiles.are_worthwhile and sums.tiles.count * math.prod(sums.parts) >= device.units:
                return {"height": height, "width": width, "outs": outs, "ins": ins}
    return None
