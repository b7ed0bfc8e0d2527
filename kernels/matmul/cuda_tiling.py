"""How the CUDA strategies cut a product into tiles. No TileLang here."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..sizes import ceil_div
from .problem import Problem

_MOST_SUMS = 128  # per thread: the rest of its registers hold operands and addresses
_RESERVED_BYTES = 3072  # barriers, a broadcast addend and alignment


class Tiling(NamedTuple):
    """A config on a problem. A *job* is one tile of the result over one of the `splits` shares of the depth."""

    problem: Problem
    device: Any
    rows: int
    columns: int
    depth: int
    stages: int
    threads: int
    swizzle: int
    splits: int
    persistent: bool = False
    cluster: int = 1

    @classmethod
    def of(cls, workload: Any, **facts: Any) -> Tiling:
        return cls(Problem.of(workload), *(facts[name] for name in cls._fields if name in facts))

    @property
    def tiles_down(self) -> int:
        return ceil_div(self.problem.rows, self.rows)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.problem.columns, self.columns)

    @property
    def tiles(self) -> int:
        return self.tiles_down * self.tiles_across

    @property
    def jobs(self) -> int:
        return self.tiles * self.splits

    @property
    def blocks(self) -> int:
        return min(self.jobs, self.device.units // self.cluster * self.cluster) if self.persistent else self.jobs

    @property
    def steps(self) -> int:
        """Of each job."""
        return ceil_div(self.problem.depth, self.depth * self.splits)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth * self.problem.itemsize

    @property
    def steps_per_block(self) -> int:
        return self.steps * ceil_div(self.jobs, self.blocks)

    def is_regular(self) -> bool:
        """A manifest may give the knobs any values."""
        powers = (self.rows, self.depth, self.threads, self.cluster)
        return (
            min(self.rows, self.depth, self.columns // 2, self.threads // 8) >= 16
            and min(self.stages - 1, self.swizzle, self.splits, self.cluster) >= 1
            and all(size.bit_count() == 1 for size in powers)
            and self.columns % 32 == 0
            and max(self.rows, self.columns, self.depth, self.threads, 128 * self.cluster) <= 256
        )

    def fits(self, shared_bytes: int) -> bool:
        return (
            self.rows * self.columns <= _MOST_SUMS * self.threads
            and shared_bytes + _RESERVED_BYTES <= self.device.shared_bytes_per_block
        )

    def can_win(self) -> bool:
        """Its tiles suit the problem, it keeps the card busy, and no knob has a value that changes nothing."""
        problem, units = self.problem, self.device.units
        is_small = self.rows < min(problem.rows, 128) or self.columns < min(problem.columns, 128)
        is_idle = 4 * self.jobs < units and self.steps > 16 and self.splits < 32
        return (
            self.rows <= max(2 * problem.rows - 1, 64)
            and self.columns <= max(2 * problem.columns - 1, 64)
            and self.depth <= max(2 * problem.depth - 1, 32)
            and not (is_idle or (is_small and self.tiles > 4 * units))
            and (self.splits == 1 or (self.jobs <= 2 * units and self.steps > 1))
            and 4 * self.splits * self.steps <= 5 * ceil_div(problem.depth, self.depth)
            and (not self.persistent or self.jobs > units)
            and self.stages <= max(self.steps_per_block, 2)
            and self.swizzle * self.cluster <= self.tiles_down
            and (self.swizzle == 1 or (self.tiles > units and self.tiles_across > 1))
        )
