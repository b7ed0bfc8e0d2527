"""How a config cuts a product into jobs, what that takes of a multiprocessor, and which configs are valid."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autotune import Device, Workload

from ..sizes import WARP, ceil_div
from ..types import Index
from .product import STEP_BYTES, Operand, Product

WARPGROUP = 128
BAND_ROWS = 64
"""Of one wgmma."""
SLAB_ROWS = 16
"""A warp's part of them."""
LOWEST_STRIP = 4
"""Of the values of `swizzle`, other than 1."""
FEW_ROWS = 128
"""Up to so many, reading the other operand takes most of the time."""
SLAB_BYTES = SLAB_ROWS * STEP_BYTES
_BARRIER_BYTES = 1024  # the ring after them is aligned to this
_LEAST_STAGES, _MOST_STAGES = 3, 16
_MOST_SUMS = {1: 192, 2: 192, 3: 128}  # per thread, by the number of warpgroups
_MOST_PARTIALS = 2**26
_MOST_INDEXED = 2**31 - 2**24  # threads index in int32, whereas TMA reaches any element
_FEW_WAVES = 8  # among more, the last wave and the tiles at the edges take too little of the time to matter
_MOST_TAIL_SHARES, _LEAST_SHARE_STEPS = 8, 4  # storing and adding a share takes about as long as so many steps
_LEAST_TAIL_STEPS = 16
_LEAST_TRIMMED = 4  # rows or columns


class Tail(NamedTuple):
    """The last wave, if it is not full. Each of its tiles becomes `shares` jobs, which still fit in that wave."""

    first: Index
    tiles: Index
    shares: Index


class Tiling(NamedTuple):
    """A config on a product. A *job* is a cluster's tiles of the result, over one share of the depth or in one phase.

    `rows`, `columns`, `left` and `right` are those of the tensor cores. If `swap`, they compute the transpose.
    The config's `splits: tail` sets `splits_tail`, and leaves `splits` at 1.
    """

    product: Product
    device: Device
    rows: int
    columns: int
    warpgroups: int
    alternate: bool
    multicast: str
    swizzle: int
    splits: int
    swap: bool = False
    trim: bool = False
    splits_tail: bool = False

    @classmethod
    def of(cls, product: Product, device: Device, knobs: Mapping[str, Any]) -> Tiling:
        tiling = cls(product, device, **{name: knobs[name] for name in (*KNOBS, "trim") if name in knobs})
        return tiling._replace(splits=1, splits_tail=True) if knobs["splits"] == "tail" else tiling

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return (self.product.right, self.product.left) if self.swap else (self.product.left, self.product.right)

    @property
    def extents(self) -> tuple[Index, Index]:
        return (self.product.columns, self.product.rows) if self.swap else (self.product.rows, self.product.columns)

    @property
    def tile(self) -> tuple[int, int, bool]:
        return self.rows, self.columns, self.swap

    @property
    def width(self) -> int:
        """The columns of the result in a tile."""
        return self.columns // self.product.factors

    # Jobs.

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """Blocks that share the right operand lie below each other, and those that share the left side by side."""
        return 1 + (self.multicast == "right"), 1 + (self.multicast == "left")

    @property
    def cluster(self) -> int:
        return math.prod(self.cluster_shape)

    @property
    def jobs_down(self) -> Index:
        return ceil_div(self.extents[0], self.rows * self.cluster_shape[0])

    @property
    def jobs_across(self) -> Index:
        return ceil_div(self.extents[1], self.width * self.cluster_shape[1])

    @property
    def jobs(self) -> Index:
        """Before the tail is split."""
        return self.jobs_down * self.jobs_across * self.splits * self.product.phase_count

    @property
    def clusters(self) -> int:
        most = self.device.units // self.cluster
        return min(self.jobs, most) if isinstance(self.jobs, int) and not self.splits_tail else most

    @property
    def turns(self) -> Index:
        """The most jobs that a cluster takes."""
        return ceil_div(self.jobs, self.clusters)

    @property
    def steps(self) -> Index:
        """The most in a job."""
        return ceil_div(self.product.steps, self.splits)

    def tail(self, smaller: Callable[..., Index] = min, larger: Callable[..., Index] = max) -> Tail:
        """A kernel passes TileLang's `min` and `max`, as its sizes may come at run time."""
        tiles = self.jobs % self.clusters
        shares = smaller(self.clusters // larger(tiles, 1), self.product.steps // _LEAST_SHARE_STEPS)
        return Tail(self.jobs - tiles, tiles, larger(smaller(shares, _MOST_TAIL_SHARES), 1))

    @property
    def is_split(self) -> bool:
        """Whether there are `partials`, and a second launch that adds them."""
        return self.splits > 1 or self.splits_tail

    def blocks_for(self, items: Index, per_block: int) -> Index:
        """Of another launch of the same function.

        TileLang gives them all this cluster's size, and lets each start early. So each must also begin with `pdl_sync`.
        """
        return ceil_div(items, per_block * self.cluster) * self.cluster

    # A block.

    @property
    def team(self) -> int:
        """The warpgroups that share a tile."""
        return 1 if self.alternate else self.warpgroups

    @property
    def bands(self) -> int:
        """Of 64 rows, in each warpgroup."""
        return self.rows // (BAND_ROWS * self.team)

    @property
    def sums(self) -> int:
        """In each thread."""
        return self.bands * self.columns // 2

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return self.warpgroups * WARPGROUP // WARP

    @property
    def registers(self) -> tuple[int, int]:
        """For each thread of the loader's warpgroup, and of the others. A single other one has all that it can use."""
        held = self.sums + 32 * self.transposes
        if self.warpgroups == 2:
            return (40, 232) if held > 128 else (56, 224)
        return (32, 160) if held > 96 else (56, 152)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * STEP_BYTES

    @property
    def slabs(self) -> int:
        """Of each warp. With two it fills one while the other leaves, but not at the cost of a ring's third stage."""
        return 2 if self._stages_beside(2) >= _LEAST_STAGES else 1

    @property
    def stages(self) -> int:
        return min(self._stages_beside(self.slabs * self.is_staged), _MOST_STAGES)

    def _stages_beside(self, slabs: int) -> int:
        free = self.device.shared_bytes_per_block - _BARRIER_BYTES - self.warps * slabs * SLAB_BYTES
        return free // self.stage_bytes

    @property
    def is_staged(self) -> bool:
        """Whether results leave through shared memory, in whole vectors. If not, each thread stores its own."""
        product = self.product
        has_vectors = self.splits > 1 or product.columns * product.itemsize % 16 == 0
        if self.swap:  # stmatrix transposes only 16-bit elements
            has_many_rows = not product.rows_vary and product.rows > FEW_ROWS
            return has_vectors and has_many_rows and product.itemsize == 2 and self.splits == 1
        return has_vectors and self.width % 32 == 0

    @property
    def partials_shape(self) -> tuple[Index, ...]:
        """The sums of each share. Rows are made of whole vectors. Those of the tail lie as its threads hold them."""
        if self.splits_tail:
            return self.clusters * self.cluster, self.rows // SLAB_ROWS, self.columns // 8, 4 * WARP
        return self.splits, self.product.rows, ceil_div(self.product.columns, 4) * 4

    @property
    def transposes(self) -> bool:
        """Whether threads must transpose each stage, as wgmma does that only for 16-bit operands."""
        return self.product.itemsize == 4 and not all(each.along_depth for each in self.operands)

    def run_length(self, operand: Operand, extent: int) -> int:
        """Of the boxes that fill `extent` rows or columns of a stage."""
        depth = self.product.step_depth
        return depth if operand.along_depth else math.gcd(depth, extent, operand.unit)

    @property
    def boxes(self) -> int:
        """That a block asks for in each step, near enough. Runs that do not lie along the depth may need many."""
        sides = zip(self.operands, (self.rows, self.columns), strict=True)
        return sum(1 if each.along_depth else extent // self.run_length(each, extent) for each, extent in sides)

    def is_ragged(self, side: int) -> bool:
        """Whether the last tiles may reach well past the end of the left operand (0) or the right one (1)."""
        if self.product.rows_vary and side == self.swap:
            return True
        return -self.extents[side] % ((self.rows, self.width)[side] * self.cluster_shape[side]) >= _LEAST_TRIMMED

    # Validity. These see numbers only.

    def is_valid(self) -> bool:
        return self._is_regular() and self._can_run() and self._can_win()

    def _is_regular(self) -> bool:
        """A manifest may give the knobs any values."""
        return (
            self.warpgroups in ((2,) if self.alternate else _MOST_SUMS)
            and self.multicast in ("none", "left", "right")
            and isinstance(self.splits, int)
            and min(self.rows, self.columns, self.swizzle, self.splits) >= 1
            and self.rows <= 384
            and self.columns
            <= (192 if self.warpgroups == 3 else 256)  # an instruction must fit the registers at launch
            and self.rows % (BAND_ROWS * self.team) == 0
            and self.columns % (8 * self.product.factors) == 0
        )

    def _can_run(self) -> bool:
        product, (left, right) = self.product, self.operands
        shared = {"left": (left, self.rows), "right": (right, self.width)}.get(self.multicast)
        if shared and (shared[0].view.window or shared[1] % 16):
            return False
        if (product.phases and (self.is_split or not self.is_staged)) or (self.splits_tail and self.swap):
            return False
        is_indexed = product.phases or self.splits_tail or not self.is_staged
        return (
            self.sums + 32 * self.transposes <= _MOST_SUMS[self.warpgroups]
            and self.stages >= _LEAST_STAGES
            and min(self.run_length(left, self.rows), self.run_length(right, self.width)) >= 8 * product.itemsize
            and (product.factors == 1 or (self.splits == 1 and not self.swap))
            and not (is_indexed and product.rows * product.columns * product.phase_count > _MOST_INDEXED)
            and (self.splits == 1 or math.prod(self.partials_shape) <= _MOST_PARTIALS)
            and (self.splits - 1) * self.steps < product.steps
        )

    def _can_win(self) -> bool:
        """Its tiles suit the problem, it keeps the card busy, and no knob has a value that changes nothing."""
        (rows, columns), blocks, units = self.extents, self.jobs * self.cluster, self.device.units
        is_small = self.rows * self.columns < min(rows, 128) * min(columns, 64)
        is_idle = 4 * blocks < units and self.steps > 32 and self.splits < units // 2
        return (
            self.rows * self.cluster_shape[0] <= max(2 * rows - 1, BAND_ROWS)
            and self.width * self.cluster_shape[1] <= max(2 * columns - 1, 32)
            and not (is_idle or (is_small and blocks > 4 * units))
            and (self.splits == 1 or (blocks <= 3 * units and self.steps > 1))
            and (self.turns > 1 or not self.alternate)
            and (self._gains_by_swapping() if self.swap else self.columns <= 16 or self.columns % 32 == 0)
            and (self.swizzle == 1 or self._has_strips())
            and (not self.trim or (self.turns <= _FEW_WAVES and (self.is_ragged(0) or self.is_ragged(1))))
            and (not self.splits_tail or self._has_idle_tail())
        )

    def _gains_by_swapping(self) -> bool:
        """For few rows, or to cut more into finer tiles, which then fill a few waves."""
        if self.product.rows <= min(self.columns * 2, FEW_ROWS):
            return True
        return self.is_staged and self.rows >= 128 and self.turns <= 4

    def _has_strips(self) -> bool:
        """Whether they change the order, and differ from half as high ones. The lowest serve even two rows of jobs."""
        is_needed = self.swizzle < 2 * self.jobs_down or self.swizzle <= LOWEST_STRIP
        return min(self.turns, self.jobs_across, self.jobs_down) > 1 and is_needed

    def _has_idle_tail(self) -> bool:
        """Whether the last wave may leave half the card idle for long. A lone wave is for `splits`, if it can serve."""
        tail, least_waves = self.tail(), 2 if self.product.factors == 1 else 1
        return (
            least_waves <= self.turns <= _FEW_WAVES
            and self.steps >= _LEAST_TAIL_STEPS
            and (self.product.rows_vary or (tail.tiles > 0 and tail.shares > 1))
        )


KNOBS = Tiling._fields[2:-2]
"""Those that the cost model chooses."""


def valid_for(product_of: Callable[[Workload], Product]) -> Callable[..., bool]:
    """A template's `valid`. A search asks about each config of one workload in turn, so the last product is kept."""
    kept: tuple[Workload, Product] | None = None

    def valid(workload: Workload, device: Device, **knobs: Any) -> bool:
        nonlocal kept
        if (last := kept) is None or last[0] is not workload:
            last = kept = workload, product_of(workload)
        return Tiling.of(last[1], device, knobs).is_valid()

    return valid
