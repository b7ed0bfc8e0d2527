"""The configs of untuned CUDA calls: of a few good tiles, the one that a rough model of the card finds fastest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from ..sizes import ceil_div
from .cuda_geometry import fma_fits, hopper_fits, mma_fits
from .cuda_tiling import Tiling
from .problem import Problem, spans_fit_int32

_Shapes = Sequence[tuple[int, int]]  # rows and columns
_HOPPER = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (16, 128), (16, 64))
_MMA = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (16, 128), (32, 64), (16, 64), (32, 32))
_FMA = ((128, 128), (128, 64), (64, 128), (64, 64), (128, 32), (16, 128), (32, 64), (32, 32), (16, 32))
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)
_KNOBS = ("rows", "columns", "depth", "stages", "threads", "swizzle", "splits")

# Of one multiprocessor, in clock cycles.
_BYTES_PER_CYCLE = 40
_LATENCY_CYCLES = 1200
_JOB_CYCLES = 1000
_SUMMING_CYCLES = 1500


def _cycles(tiling: Tiling, products_per_cycle: int) -> float:
    area, units = tiling.rows * tiling.columns, tiling.device.units
    waiting = max(tiling.stage_bytes / _BYTES_PER_CYCLE, _LATENCY_CYCLES / (tiling.stages - 1))
    step = max(area * tiling.depth / products_per_cycle, waiting)
    summing = _SUMMING_CYCLES + 8 * area * tiling.jobs / units / _BYTES_PER_CYCLE if tiling.splits > 1 else 0
    return ceil_div(tiling.jobs, units) * (tiling.steps * step + _JOB_CYCLES + area / 16) + summing


def _best(
    fits: Callable[[Tiling], bool], products_per_cycle: int, tilings: Iterable[Tiling], knobs: Sequence[str]
) -> Any:
    """Of those that take equally long, the first."""
    best = min(filter(fits, tilings), key=lambda tiling: _cycles(tiling, products_per_cycle), default=None)
    return best and {name: getattr(best, name) for name in knobs}


def _tilings(
    problem: Problem, device: Any, shapes: _Shapes, depths: Sequence[int], stages: Sequence[int], sums: int
) -> Iterator[Tiling]:
    """A tile with more than `sums` elements for each of 128 threads gets twice as many threads."""
    for (rows, columns), splits, depth, count, swizzle in product(shapes, _SPLITS, depths, stages, (8, 1)):
        threads = 256 if rows * columns > 128 * sums else 128
        yield Tiling(problem, device, rows, columns, depth, count, threads, swizzle, splits)


def hopper(workload: Any, device: Any) -> Any:
    problem = Problem.of(workload)
    may_be_copied = problem.itemsize == 4 or problem.left.width % 8 or problem.right.width % 8
    if may_be_copied and min(problem.rows, problem.columns, problem.depth) < 512 and spans_fit_int32(workload):
        return None  # `mma` reads such operands in place
    tilings = _tilings(problem, device, _HOPPER, (128 // problem.itemsize, 32), (6, 4, 3, 2), sums=64)
    looping = (each._replace(persistent=each.jobs > device.units) for each in tilings)
    return _best(hopper_fits, 8192 // problem.itemsize, looping, (*_KNOBS, "persistent", "cluster"))


def mma(workload: Any, device: Any) -> Any:
    problem = Problem.of(workload)
    return _best(
        mma_fits, 2048 // problem.itemsize, _tilings(problem, device, _MMA, (32, 64), (3, 4, 2), sums=128), _KNOBS
    )


def fma(workload: Any, device: Any) -> Any:
    return _best(fma_fits, 64, _tilings(Problem.of(workload), device, _FMA, (16, 32), (3, 4, 2), sums=16), _KNOBS)
