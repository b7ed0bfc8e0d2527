"""How the `gather` strategy tiles a product, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property, lru_cache

from autotune import Device, Workload

from ....pieces.sizes import WARP, ceil_div
from ...problem import problem_of, supported
from .limits import BLOCK, MOST_PARTIALS, power_above
from .product import Product, Side, product_of

_HOPELESS = 2  # times the estimate for the default config
_MOST_HELD = 160  # registers for sums and for elements on their way to shared memory


@dataclass(frozen=True)
class Tile:
    """Part of an operand in shared memory, as `lines` of `length` elements that lie as they do in global memory."""

    side: Side
    lines: int
    length: int
    itemsize: int

    @property
    def pitch(self) -> int:
        """The padding spreads a warp's reads over all banks."""
        return self.length + (4 if self.itemsize == 4 and not self.side.transposed else 8)

    @property
    def size(self) -> int:
        return self.lines * self.pitch

    @property
    def vectors(self) -> int:
        return self.lines * self.length // self.side.vector

    @property
    def asynchronous(self) -> bool:
        return self.side.vector * self.itemsize >= 4


@dataclass(frozen=True)
class Tiling:
    """A product and a config, and the sizes that follow."""

    product: Product
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def warp_tile(self) -> tuple[int, int]:
        rows, columns = self.rows, self.columns
        while rows * columns * self.warps > self.rows * self.columns:
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
        return rows, columns

    @property
    def warp_blocks(self) -> tuple[int, int]:
        """A warp's blocks of 16 by 16, down and across."""
        rows, columns = self.warp_tile
        return rows // BLOCK, columns // BLOCK

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.product.sizes[0], self.rows), ceil_div(self.product.sizes[1], self.columns)

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.product.batches * self.splits

    @property
    def steps(self) -> int:
        """Of one block, through the depth."""
        return ceil_div(self.product.sizes[2], self.depth * self.splits)

    @cached_property
    def tiles(self) -> tuple[Tile, Tile]:
        return self._tile(self.product.left, self.rows), self._tile(self.product.right, self.columns)

    def _tile(self, side: Side, count: int) -> Tile:
        return Tile(side, *((self.depth, count) if side.transposed else (count, self.depth)), self.product.itemsize)

    @property
    def sums_pitch(self) -> int:
        return self.columns + 8

    @property
    def shared_bytes(self) -> int:
        """The sums leave through the memory that held the operands."""
        operands = min(self.stages, self.steps) * sum(tile.size for tile in self.tiles) * self.product.itemsize
        return max(operands, 4 * self.rows * self.sums_pitch)


def tiling_of(workload: Workload, *knobs: int) -> Tiling:
    return Tiling(product_of(problem_of(workload)), *knobs)


def covers(workload: Workload) -> bool:
    return supported(workload) and not problem_of(workload).depthwise


def valid(
    workload: Workload, device: Device, rows: int, columns: int, depth: int, warps: int, stages: int, splits: int
) -> bool:
    """Hopeless configs are left out too. Among them are long unsplit sums, in which tensor cores lose precision."""
    tiling = tiling_of(workload, rows, columns, depth, warps, stages, splits)
    if not isinstance(splits, int) or not _fits(tiling, device):  # a manifest's `tail` is for other strategies
        return False
    return _estimate(tiling, device) <= _HOPELESS * _estimate(_best(tiling.product, device), device)


def default(workload: Workload, device: Device) -> dict[str, int]:
    best = _best(product_of(problem_of(workload)), device)
    return {name: getattr(best, name) for name in ("rows", "columns", "depth", "warps", "stages", "splits")}


@lru_cache(maxsize=256)
def _best(product: Product, device: Device) -> Tiling:
    sides = (16, 32, 64, 128)
    knobs = itertools.product(sides, sides, (32, 64, 128), (4, 8), (2, 3, 4), (1, 2, 4, 8, 16, 32, 64, 128, 256))
    tilings = (tiling for each in knobs if _fits(tiling := Tiling(product, *each), device))
    return min(tilings, key=lambda tiling: _estimate(tiling, device))


def _fits(tiling: Tiling, device: Device) -> bool:
    product, sizes = tiling.product, (tiling.rows, tiling.columns, tiling.depth)
    wanted = product.sizes
    if any(not BLOCK <= size <= max(power_above(whole), 2 * BLOCK) for size, whole in zip(sizes, wanted, strict=True)):
        return False
    if tiling.splits < 1 or not 2 <= tiling.stages <= max(tiling.steps, 2) or tiling.blocks >= 2**31:
        return False
    if tiling.splits > 1 and (
        tiling.splits * tiling.depth >= wanted[2] + tiling.depth
        or tiling.blocks > 8 * device.units
        or tiling.splits * product.tensors[product.result.name].numel > MOST_PARTIALS
    ):
        return False
    if any(size != power_above(size) for size in sizes) or tiling.warps not in (4, 8) or min(tiling.warp_tile) < BLOCK:
        return False
    held = tiling.rows * tiling.columns + sum(tile.vectors for tile in tiling.tiles if not tile.asynchronous)
    return held <= _MOST_HELD * tiling.threads and tiling.shared_bytes <= device.shared_bytes_per_block


def _estimate(tiling: Tiling, device: Device) -> float:
    """Nanoseconds, fitted to an H100. Blocks on one multiprocessor share its throughput, and overlap their waits."""
    product, area = tiling.product, tiling.rows * tiling.columns
    rate = 4500 if product.itemsize == 2 else 1200 if product.problem.tf32 else 200
    loads = sum(tile.vectors for tile in tiling.tiles)
    fragments = sum(tiling.warp_tile) * tiling.depth * tiling.warps * product.itemsize
    work = tiling.steps * (area * tiling.depth / rate + loads / 12 + fragments / 310) + area / 7
    ahead = tiling.stages - 1 if all(tile.asynchronous for tile in tiling.tiles) else 1
    waits = tiling.steps * (400 / ahead + 20) + work / tiling.warps
    registers = min(64 * tiling.threads + 1.5 * area + 3 * loads, 255 * tiling.threads)
    resident = max(
        int(min(device.shared_bytes_per_unit / tiling.shared_bytes, device.registers_per_unit / registers)), 1
    )
    turns = ceil_div(tiling.blocks, device.units)
    merge = 1750 + tiling.blocks * area / 5000 if tiling.splits > 1 else 0
    return 1500 + turns * work + ceil_div(turns, resident) * waits + merge
