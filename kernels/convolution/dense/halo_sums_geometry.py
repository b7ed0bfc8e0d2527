"""The blocks of the `halo_sums` strategy, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

from ...sizes import WARP, ceil_div
from ..problem import Pair, problem_of
from .limits import BLOCK, MOST_PARTIALS, power_above
from .tiles import Patch, Tiles, resident_blocks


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
        return self.tiles.problem.tensors["grad_weight"].numel

    def resident(self, device: Any) -> int:
        shared_bytes = 2 * sum(patch.elements + patch.arriving for patch in self.patches)
        return resident_blocks(device, shared_bytes, self.threads, 16 * self.tiles.taps + 96)

    def teams(self, device: Any) -> int:
        return min(max(self.resident(device) * device.units // math.prod(self.parts), 1), self.tiles.count)


def sums_of(workload: Any, height: int, width: int, outs: int, ins: int) -> HaloSums:
    return HaloSums(Tiles(problem_of(workload), height, width), outs, ins)


def valid(workload: Any, device: Any, height: int, width: int, outs: int, ins: int) -> bool:
    if outs not in (32, 64, 128) or ins not in (16, 32, 64) or not 0 < height <= 16 or width < BLOCK or width % BLOCK:
        return False
    sums = sums_of(workload, height, width, outs, ins)
    problem = sums.tiles.problem
    if outs > max(power_above(problem.out_channels), 32) or ins > max(power_above(problem.in_channels), BLOCK):
        return False
    return not sums.tiles.overhangs and sums.resident(device) > 0 and sums.teams(device) * sums.weights <= MOST_PARTIALS


def default(workload: Any, device: Any) -> dict[str, int] | None:
    shapes = ((4, 32), (8, 16), (4, 16))
    for (outs, ins), (height, width) in itertools.product(((64, 32), (32, 32), (64, 16), (32, 16)), shapes):
        if valid(workload, device, height, width, outs, ins):
            sums = sums_of(workload, height, width, outs, ins)
            if sums.tiles.are_worthwhile and sums.tiles.count * math.prod(sums.parts) >= device.units:
                return {"height": height, "width": width, "outs": outs, "ins": ins}
    return None
