"""How the `gather` strategy tiles a product, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...sizes import WARP, ceil_div
from ..problem import problem_of, supported
from .limits import BLOCK, MOST_PARTIALS, power_above
from .product import Product, Side, product_of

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
    def asynchronous(self) -> bool:
        return self.side.vector * self.itemsize >= 4


@dataclass(frozen=True)
class Tiling:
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
    def grid(self) -> tuple[int, int]:
        product = self.product
        return ceil_div(product.size(product.rows), self.rows), ceil_div(product.size(product.columns), self.columns)

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.product.batches * self.splits

    @property
    def steps(self) -> int:
        """Of one block, through the depth."""
        return ceil_div(self.product.size(self.product.depth), self.depth * self.splits)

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


def tiling_of(workload: Any, *knobs: int) -> Tiling:
    return Tiling(product_of(problem_of(workload)), *knobs)


def covers(workload: Any) -> bool:
    return supported(workload) and not problem_of(workload).depthwise


def valid(
    workload: Any, device: Any, rows: int, columns: int, depth: int, warps: int, stages: int, splits: int
) -> bool:
    return _fits(tiling_of(workload, rows, columns, depth, warps, stages, splits), device)


def _fits(tiling: Tiling, device: Any) -> bool:
    product, sizes = tiling.product, (tiling.rows, tiling.columns, tiling.depth)
    if any(size != power_above(size) for size in (*sizes, tiling.warps)) or min(sizes) < BLOCK:
        return False
    if tiling.warps > 8 or min(tiling.warp_tile) < BLOCK or tiling.splits < 1:
        return False
    wanted = [product.size(axes) for axes in (product.rows, product.columns, product.depth)]
    if any(size > max(power_above(whole), 2 * BLOCK) for size, whole in zip(sizes, wanted, strict=True)):
        return False
    if not 2 <= tiling.stages <= max(tiling.steps, 2) or tiling.blocks >= 2**31:
        return False
    if tiling.splits > 1 and (
        (tiling.splits - 1) * tiling.steps * tiling.depth >= wanted[2] + wanted[2] // 4
        or tiling.steps * tiling.depth >= wanted[2]
        or tiling.blocks > 8 * device.units
        or tiling.splits * product.tensors[product.result.name].numel > MOST_PARTIALS
    ):
        return False
    held = tiling.rows * tiling.columns + sum(
        each.lines * each.length for each in tiling.tiles if not each.asynchronous
    )
    return held <= _MOST_HELD * tiling.threads and tiling.shared_bytes <= device.shared_bytes_per_block


def default(workload: Any, device: Any) -> dict[str, int]:
    product = product_of(problem_of(workload))
    sides = (16, 32, 64, 128)
    knobs = itertools.product(sides, sides, (32, 64), (4, 8), (2, 3), (1, 2, 4, 8, 16, 32, 64, 128, 256))
    tilings = [tiling for each in knobs if _fits(tiling := Tiling(product, *each), device)]
    best = min(tilings, key=lambda tiling: _cycles(tiling, device))
    return {name: getattr(best, name) for name in ("rows", "columns", "depth", "warps", "stages", "splits")}


def _cycles(tiling: Tiling, device: Any) -> float:
    """A rough estimate. Blocks on one multiprocessor share its throughput, and hide each other's waits."""
    product, problem = tiling.product, tiling.product.problem
    rate = 1200 if product.itemsize == 2 else 400 if problem.tf32 else 70  # multiplications in a cycle
    loads = sum(tile.lines * tile.length / min(12 * tile.side.vector, 48 / tile.itemsize) for tile in tiling.tiles)
    work = (
        tiling.steps * (tiling.rows * tiling.columns * tiling.depth / rate + loads) + tiling.rows * tiling.columns / 8
    )
    ahead = tiling.stages - 1 if all(tile.asynchronous for tile in tiling.tiles) else 1
    waits = 1500 + tiling.steps * 700 / ahead
    registers = 64 + 1.5 * tiling.rows * tiling.columns / tiling.threads
    room = min(
        device.shared_bytes_per_unit / tiling.shared_bytes, device.registers_per_unit / registers / tiling.threads
    )
    turns = ceil_div(tiling.blocks, device.units)
    merge = 3000 + tiling.splits * product.tensors[product.result.name].numel / 200 if tiling.splits > 1 else 0
    return turns * work * (1 + 1 / tiling.warps) + ceil_div(turns, max(int(room), 1)) * waits + merge
