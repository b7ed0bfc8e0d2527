"""How the CUDA strategies cut a product into tiles, and which configs can serve it."""

from __future__ import annotations

from typing import Any, NamedTuple

from autotune import TensorSpec

from ..sizes import WARP, ceil_div
from .problem import VECTOR_BYTES, Matrix, Problem, layouts, output_of, spans_fit_int32, supported

WARPGROUP = 128
FMA_PADDING = 4  # floats after each run in shared memory, so that neighbouring runs start in other banks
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

    def fits(self, shared_bytes: int) -> bool:
        return (
            self.rows * self.columns <= _MOST_SUMS * self.threads
            and shared_bytes + _RESERVED_BYTES <= self.device.shared_bytes_per_block
        )

    def is_sensible(self) -> bool:
        """No tile is mostly outside the problem, no share is empty, and no knob has a value that changes nothing."""
        problem, units = self.problem, self.device.units
        return (
            self.rows <= max(2 * problem.rows - 1, 64)
            and self.columns <= max(2 * problem.columns - 1, 64)
            and self.depth <= max(2 * problem.depth - 1, 32)
            and (self.splits == 1 or (self.jobs <= 2 * units and self.steps > 1))
            and (self.splits - 1) * self.steps * self.depth < problem.depth
            and (not self.persistent or self.jobs > units)
            and self.stages <= max(self.steps * ceil_div(self.jobs, self.blocks), 2)
            and self.swizzle * self.cluster <= self.tiles_down
            and (self.swizzle == 1 or (self.tiles > units and self.tiles_across > 1))
        )


def hopper_layouts(workload: Any) -> dict[str, TensorSpec]:
    """TMA moves runs of whole vectors, and wgmma can transpose only 16-bit operands."""
    return layouts(workload, VECTOR_BYTES, whole_vectors=True, by_depth=output_of(workload).itemsize == 4)


def hopper_covers(workload: Any, device: Any) -> bool:
    if device.arch != "sm_90a" or not supported(workload):
        return False
    problem = Problem.of(workload)
    matrices = [each for each in (problem.left, problem.right, problem.addend) if isinstance(each, Matrix)]
    return (
        problem.uses_tensor_cores
        and min(problem.columns, problem.depth) >= 8
        and (problem.rows > 1 or problem.columns % 8 == 0)  # a lone row cannot be padded
        and all(each.width > 1 and each.pitch * problem.itemsize % VECTOR_BYTES == 0 for each in matrices)
        and max(problem.rows, problem.columns, *(each.pitch for each in matrices)) < 2**28
    )


def hopper_fits(tiling: Tiling) -> bool:
    problem, rows, columns, threads = tiling.problem, tiling.rows, tiling.columns, tiling.threads
    staging = rows * columns * problem.itemsize * (tiling.splits == 1)
    if rows < 64:  # too few for wgmma, so these use mma.sync
        divides = problem.itemsize == 2 and problem.rows <= 2 * rows and threads == WARPGROUP and columns % 64 == 0
    else:
        divides = rows % (64 * threads // WARPGROUP) == 0
    return (
        divides
        and tiling.fits(tiling.stages * tiling.stage_bytes + staging)
        and tiling.tiles_down % tiling.cluster == 0
        and tiling.is_sensible()
    )


def tiled_layouts(workload: Any) -> dict[str, TensorSpec]:
    return layouts(workload, VECTOR_BYTES)


def mma_covers(workload: Any) -> bool:
    return supported(workload) and Problem.of(workload).uses_tensor_cores and spans_fit_int32(workload)


def mma_fits(tiling: Tiling) -> bool:
    sums = tiling.rows * tiling.columns // tiling.threads
    divides = tiling.rows * tiling.columns >= 16 * 16 * tiling.threads // WARP
    return divides and sums >= 8 and tiling.fits(tiling.stages * tiling.stage_bytes) and tiling.is_sensible()


def fma_covers(workload: Any) -> bool:
    return supported(workload) and not Problem.of(workload).uses_tensor_cores and spans_fit_int32(workload)


def fma_patch(tiling: Tiling) -> tuple[int, int]:
    """The rows and columns of the sums that a thread holds. Sixteen threads lie across a tile."""
    return tiling.rows * 16 // tiling.threads, tiling.columns // 16


def fma_fits(tiling: Tiling) -> bool:
    down, across = fma_patch(tiling)
    padding = 4 * FMA_PADDING * (tiling.rows + tiling.columns + 2 * tiling.depth)
    return (
        1 <= down <= 8
        and 1 <= across <= 8
        and tiling.fits(tiling.stages * (tiling.stage_bytes + padding))
        and tiling.is_sensible()
    )


def hopper_valid(**facts: Any) -> bool:
    return hopper_fits(Tiling.of(**facts))


def mma_valid(**facts: Any) -> bool:
    return mma_fits(Tiling.of(**facts))


def fma_valid(**facts: Any) -> bool:
    return fma_fits(Tiling.of(**facts))
