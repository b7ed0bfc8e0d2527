"""How the `halo` strategies cut images into tiles, and which problems they serve. No TileLang here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ...sizes import ceil_div
from ..problem import Pair, Problem, problem_of
from . import gather_geometry
from .limits import BLOCK, LARGE, power_above

_MOST_REACH, _MOST_SUMMED_TAPS = 8, 9
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


def rounded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Images:
    name: str
    channels: int
    size: Pair
    channels_last: bool

    @property
    def vector(self) -> int:
        return math.gcd(8, self.channels if self.channels_last else self.size[1])

    def offset(self, image: Any, channel: Any, y: Any, x: Any) -> Any:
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
        return rounded(self.lead + self.size[1], 1 if self.images.channels_last else self.images.vector)

    @property
    def pixels(self) -> int:
        return rounded(self.size[0] * self.width, 1 if self.images.channels_last else BLOCK)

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
        problem, backward = self.problem, self.problem.direction == "input"
        names = ("grad_input" if backward else "input", "out" if problem.direction == "forward" else "grad_out")
        input = Images(names[0], problem.in_channels, problem.in_size, problem.channels_last)
        out = Images(names[1], problem.out_channels, problem.out_size, problem.channels_last)
        return (out, input) if backward else (input, out)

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

    def corner(self, tile: Any) -> tuple[Any, Any, Any]:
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


def resident_blocks(device: Any, shared_bytes: int, threads: int, registers: int) -> int:
    by_memory = device.shared_bytes_per_unit // (shared_bytes + _RESERVED_BYTES)
    return min(by_memory, device.registers_per_unit // (threads * registers), device.threads_per_unit // threads)


def covers(workload: Any) -> bool:
    problem = problem_of(workload)
    if not gather_geometry.covers(workload) or problem.dtype == "float32":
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
