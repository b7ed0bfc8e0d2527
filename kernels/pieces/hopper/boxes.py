"""What the loader asks of TMA in each step.

TMA takes longer to fill a run with zeros than to fetch it. So with `trim`, a box that lies outside its operand is left
out, and one that crosses the end gets fewer runs, through a second tensor map. What the stage held there stays, and
meets only sums that are never stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from ..buffers import once
from ..sizes import ceil_div
from ..types import Buffer, Expr, Index
from . import tma
from .jobs import Job
from .product import STEP_BYTES, Operand
from .tiling import Tiling

_MOST_RUNS = 256  # in a box


class _Side(NamedTuple):
    """A job's rows of the left operand, or its columns of the right one."""

    operand: Operand
    start: Index
    extent: int
    end: Index  # of the operand
    length: int  # of a run
    is_shared: bool
    is_trimmed: bool

    @classmethod
    def of(cls, tiling: Tiling, index: int, job: Job) -> "_Side":
        operand, extent = tiling.operands[index], (tiling.rows, tiling.width)[index]
        is_shared, is_trimmed = tiling.multicast == ("left", "right")[index], tiling.trim and tiling.is_ragged(index)
        length = tiling.run_length(operand, extent)
        return cls(operand, job[index], extent, tiling.extents[index], length, is_shared, is_trimmed)

    @property
    def fetched(self) -> Index:
        """Its rows or columns that arrive. A box keeps all of its runs unless they lie along the depth."""
        if not self.is_trimmed:
            return self.extent
        unit = 1 if self.operand.along_depth else self.length
        return ceil_div(T.max(T.min(self.end - self.start, self.extent), 0), unit) * unit


def stage_bytes(tiling: Tiling, job: Job) -> Index:
    """That arrive in each step of a job."""
    left, right = (_Side.of(tiling, index, job).fetched for index in (0, 1))
    total = (left + right * tiling.product.factors) * STEP_BYTES
    return once(total) if tiling.trim else total


@T.macro
def fetch(
    tiling: Tiling,
    index: int,
    tensors: Sequence[Buffer],
    job: Job,
    depth: Expr,
    rank: Index,
    ring: Buffer,
    stage: Expr,
    filled: Buffer,
) -> None:
    """Fills one side of a stage. If a cluster shares that side, each block fetches half of the runs for both."""
    side, step_depth = _Side.of(tiling, index, job), tiling.product.step_depth
    operand, start, extent, length = side.operand, side.start, side.extent, side.length
    breadth = extent // ceil_div(extent, _MOST_RUNS) if operand.along_depth else length  # a box's rows or columns
    runs = (breadth if operand.along_depth else step_depth) // (1 + side.is_shared)
    skipped = rank * runs if side.is_shared else 0
    for factor in tuple(range(len(tensors))):  # TileLang would rename a tensor after the loop's variable
        for box in T.unroll(extent // breadth):
            first = start + box * breadth
            spot = (first + skipped, depth) if operand.along_depth else (first, depth + skipped)
            for condition, count in _choices(side, spot[0], runs):
                if condition:
                    tma.load(
                        tma.tensor_map(tensors[factor], operand.view, count, length, rounds=True),
                        operand.view,
                        operand.corner(*spot, job.phase),
                        ring[stage, (factor * extent + box * breadth) * step_depth + skipped * length],
                        filled[stage],
                        side.is_shared,
                    )


def _choices(side: _Side, position: Expr, runs: int) -> list[tuple[Expr, Index]]:
    """The runs that the box at a position may have, each with its condition. At most one of those holds."""
    if not side.is_trimmed:
        return [(True, runs)]
    if not side.operand.along_depth:
        return [(position < side.end, runs)]
    is_last = T.And(position < side.end, position + runs >= side.end)
    return [(position + runs < side.end, runs), (is_last, (side.end - 1) % runs + 1)]
