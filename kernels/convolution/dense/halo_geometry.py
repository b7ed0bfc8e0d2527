"""The blocks of the `halo` strategy, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from ...sizes import WARP, ceil_div
from ..problem import problem_of
from .limits import BLOCK, power_above
from .tiles import Patch, Tiles, resident_blocks, rounded


@dataclass(frozen=True)
class Halo:
    """A block keeps the weights of `channels` results. Each warp has a `strip` of rows, 16 pixels wide."""

    tiles: Tiles
    channels: int
    strip: int
    threads: int

    @property
    def patch(self) -> Patch:
        return self.tiles.patch_of(rounded(self.tiles.sides[0].channels, BLOCK))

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

    def resident(self, device: Any) -> int:
        shared_bytes = 2 * (self.room + self.patch.arriving + self.channels * self.weight_pitch)
        registers = self.strip * self.channels // 2 + 4 * (self.strip + self.tiles.reach[0]) + 64
        return resident_blocks(device, shared_bytes, self.threads, registers) if registers < 256 else 0

    def teams(self, device: Any) -> int:
        """Of `parts` blocks each, which share a tile."""
        return min(max(self.resident(device) * device.units // self.parts, 1), self.tiles.count)


def halo_of(workload: Any, width: int, channels: int, strip: int, warps: int) -> Halo:
    return Halo(Tiles(problem_of(workload), strip * warps * BLOCK // width, width), channels, strip, warps * WARP)


def valid(workload: Any, device: Any, width: int, channels: int, strip: int, warps: int) -> bool:
    if width < BLOCK or width != power_above(width) or warps not in (4, 8) or width > warps * BLOCK:
        return False
    halo = halo_of(workload, width, channels, strip, warps)
    if strip not in (2, 4, 8) or channels not in (32, 64) or halo.tiles.overhangs:
        return False
    return channels < halo.tiles.sides[1].channels + 32 and halo.resident(device) > 0


def default(workload: Any, device: Any) -> dict[str, int] | None:
    """The largest warp tile that still fills the card. Planes are read and written faster in long rows."""
    widths = (16,) if problem_of(workload).channels_last else (64, 32, 16)
    sizes = ((64, 4), (32, 4), (32, 2))
    for least, (channels, strip), width in itertools.product((device.units / 2, device.units / 4), sizes, widths):
        if valid(workload, device, width, channels, strip, 4):
            halo = halo_of(workload, width, channels, strip, 4)
            if halo.tiles.are_worthwhile and halo.tiles.count * halo.parts >= least:
                return {"width": width, "channels": channels, "strip": strip, "warps": 4}
    return None
