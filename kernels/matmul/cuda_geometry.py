"""Which workloads each CUDA strategy covers, and which of its configs can serve them."""

from __future__ import annotations

from typing import Any

from ..sizes import WARP
from .cuda_tiling import Tiling
from .problem import VECTOR_BYTES, Problem, spans_fit_int32, supported

WARPGROUP = 128
FMA_PADDING = 4  # floats after each run in shared memory, so that neighbouring runs start in other banks
_ENOUGH_IN_FLIGHT = 96 << 10  # bytes, to hide the latency of TMA


def hopper_covers(workload: Any, device: Any) -> bool:
    if device.arch != "sm_90a" or not supported(workload):
        return False
    problem = Problem.of(workload)
    operands = problem.left, problem.right
    return (
        problem.uses_tensor_cores
        and min(problem.columns, problem.depth) >= 8
        and all(each.width > 1 and each.pitch * problem.itemsize % VECTOR_BYTES == 0 for each in operands)
        and max(problem.rows, problem.columns, *(each.pitch for each in operands)) < 2**28
        and (problem.has_whole_vectors or spans_fit_int32(workload))
    )


def is_staged(tiling: Tiling) -> bool:
    """Whether the result leaves through TMA, which would write all of a row's last vector."""
    return tiling.splits == 1 and tiling.problem.has_whole_vectors


def hopper_fits(tiling: Tiling) -> bool:
    problem, rows, columns, threads = tiling.problem, tiling.rows, tiling.columns, tiling.threads
    if not tiling.is_regular():
        return False
    if rows < 64:  # too few for wgmma, so these use mma.sync
        divides = problem.itemsize == 2 and problem.rows <= 2 * rows and threads == WARPGROUP and columns % 64 == 0
    else:
        divides = rows % (64 * threads // WARPGROUP) == 0
    ring = tiling.stages * tiling.stage_bytes
    return (
        divides
        and tiling.fits(ring + rows * columns * problem.itemsize * is_staged(tiling))
        and tiling.tiles_down % tiling.cluster == 0
        and 1 in (tiling.cluster, tiling.splits)  # with both, a launch can fail for its cluster size
        and (2 * tiling.stages > min(tiling.steps_per_block, 8) or (tiling.stages > 2 and ring >= _ENOUGH_IN_FLIGHT))
        and tiling.can_win()
    )


def mma_covers(workload: Any) -> bool:
    return supported(workload) and Problem.of(workload).uses_tensor_cores and spans_fit_int32(workload)


def mma_fits(tiling: Tiling) -> bool:
    return (
        tiling.is_regular()
        and tiling.columns.bit_count() == 1
        and tiling.rows * tiling.columns >= 16 * 16 * tiling.threads // WARP
        and tiling.fits(tiling.stages * tiling.stage_bytes)
        and tiling.can_win()
    )


def fma_covers(workload: Any) -> bool:
    return supported(workload) and not Problem.of(workload).uses_tensor_cores and spans_fit_int32(workload)


def fma_patch(tiling: Tiling) -> tuple[int, int]:
    """The rows and columns of the sums that a thread holds. Sixteen threads lie across a tile."""
    return tiling.rows * 16 // tiling.threads, tiling.columns // 16


def fma_fits(tiling: Tiling) -> bool:
    if not tiling.is_regular():
        return False
    down, across = fma_patch(tiling)
    padding = 4 * FMA_PADDING * (tiling.rows + tiling.columns + 2 * tiling.depth)
    return (
        down <= 8
        and across in (2, 4, 8)
        and tiling.fits(tiling.stages * (tiling.stage_bytes + padding))
        and tiling.can_win()
    )


def hopper_valid(**facts: Any) -> bool:
    return hopper_fits(Tiling.of(**facts))


def mma_valid(**facts: Any) -> bool:
    return mma_fits(Tiling.of(**facts))


def fma_valid(**facts: Any) -> bool:
    return fma_fits(Tiling.of(**facts))
