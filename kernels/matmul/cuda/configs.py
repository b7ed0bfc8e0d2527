"""How the CUDA strategies cut a product into tiles, which configs are valid, and which serve untuned calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from autotune import Device, Workload

from ...pieces.sizes import WARP, ceil_div
from ..problem import VECTOR_BYTES, Problem, output_of, round_up, spans_fit_int32, supported

WARPGROUP = 128
FMA_PADDING = 4  # floats after each run in shared memory, so that neighbouring runs start in other banks
_MOST_SUMS = 128  # per thread: the rest of its registers hold operands and addresses
_RESERVED_BYTES = 3072  # barriers, a broadcast addend and alignment
_ENOUGH_IN_FLIGHT = 96 << 10  # bytes, to hide the latency of TMA

# What defaults are chosen from.
Estimates = Iterator[tuple[dict[str, int], float]]  # valid configs, with their cycles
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


class Tiling(NamedTuple):
    """A config on a problem. A *job* is one tile of the result over one of the `splits` shares of the depth."""

    problem: Problem
    device: Device
    rows: int
    columns: int
    depth: int
    stages: int
    threads: int
    swizzle: int
    splits: int
    persistent: bool = False
    cluster: int = 1

    @property
    def tiles_down(self) -> int:
        """Rows that come at run time may leave the last cluster a tile that lies wholly outside the result."""
        tiles = ceil_div(self.problem.rows, self.rows)
        return tiles if isinstance(tiles, int) else round_up(tiles, self.cluster)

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
        return min(self.jobs, self.most_blocks) if self.persistent else self.jobs

    @property
    def most_blocks(self) -> int:
        """Of a persistent grid."""
        return self.device.units // self.cluster * self.cluster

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

    @property
    def partials_shape(self) -> tuple[int, int, int]:
        """Of the shares of a split product. Its rows are made of whole vectors of four floats."""
        return self.splits, self.problem.rows, round_up(self.problem.columns, 4)

    @property
    def overlaps(self) -> bool:
        """Whether the launch that adds the shares can start while they are being computed, and wait on the card."""
        return self.splits > 1 and self.device.arch == "sm_90a"

    @property
    def is_staged(self) -> bool:
        """Whether `hopper` sends the result out through TMA, which would write all of a row's last vector."""
        return self.splits == 1 and self.problem.has_whole_vectors

    def is_regular(self) -> bool:
        """A manifest may give the knobs any values."""
        powers = (self.rows, self.depth, self.threads, self.cluster)
        return (
            isinstance(self.splits, int)  # `tail` is for `ring` alone
            and min(self.rows, self.depth, self.columns // 2, self.threads // 8) >= 16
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


def valid_if(fits: Callable[[Tiling], bool]) -> Callable[..., bool]:
    """A template's `valid`, which is offered the workload, the device and each knob by name."""

    def valid(workload: Workload, **offered: Any) -> bool:
        return fits(Tiling(Problem.of(workload), *(offered[name] for name in Tiling._fields if name in offered)))

    return valid


def hopper_covers(workload: Workload, device: Device) -> bool:
    if device.arch != "sm_90a" or not supported(workload):
        return False
    if "depth" in workload.dynamic_sizes and output_of(workload).itemsize == 4:  # its copies' pitch would vary too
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
        and tiling.fits(ring + rows * columns * problem.itemsize * tiling.is_staged)
        and tiling.tiles_down % tiling.cluster == 0
        and 1 in (tiling.cluster, tiling.splits)  # with both, a launch can fail for its cluster size
        and (2 * tiling.stages > min(tiling.steps_per_block, 8) or (tiling.stages > 2 and ring >= _ENOUGH_IN_FLIGHT))
        and tiling.can_win()
    )


def mma_covers(workload: Workload) -> bool:
    return supported(workload) and Problem.of(workload).uses_tensor_cores and spans_fit_int32(workload)


def mma_fits(tiling: Tiling) -> bool:
    return (
        tiling.is_regular()
        and tiling.columns.bit_count() == 1
        and tiling.rows * tiling.columns >= 16 * 16 * tiling.threads // WARP
        and tiling.fits(tiling.stages * tiling.stage_bytes)
        and tiling.can_win()
    )


def fma_covers(workload: Workload) -> bool:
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


def _cycles(tiling: Tiling, products_per_cycle: int) -> float:
    """A rough model of the card. An untuned call gets the one of a few good tiles that it finds fastest."""
    area, units = tiling.rows * tiling.columns, tiling.device.units
    waiting = max(tiling.stage_bytes / _BYTES_PER_CYCLE, _LATENCY_CYCLES / (tiling.stages - 1))
    step = max(area * tiling.depth / products_per_cycle, waiting)
    summing = _SUMMING_CYCLES + 8 * area * tiling.jobs / units / _BYTES_PER_CYCLE if tiling.splits > 1 else 0
    return ceil_div(tiling.jobs, units) * (tiling.steps * step + _JOB_CYCLES + area / 16) + summing


def _estimates(
    fits: Callable[[Tiling], bool], products_per_cycle: int, tilings: Iterable[Tiling], knobs: Sequence[str]
) -> Estimates:
    for tiling in filter(fits, tilings):
        yield {name: getattr(tiling, name) for name in knobs}, _cycles(tiling, products_per_cycle)


def _best(estimates: Estimates) -> dict[str, int] | None:
    """Of those that take equally long, the first."""
    return min(estimates, key=lambda each: each[1], default=(None,))[0]


def _tilings(
    problem: Problem, device: Device, shapes: _Shapes, depths: Sequence[int], stages: Sequence[int], sums: int
) -> Iterator[Tiling]:
    """A tile with more than `sums` elements for each of 128 threads gets twice as many threads."""
    for (rows, columns), splits, depth, count, swizzle in product(shapes, _SPLITS, depths, stages, (8, 1)):
        threads = 256 if rows * columns > 128 * sums else 128
        yield Tiling(problem, device, rows, columns, depth, count, threads, swizzle, splits)


def is_better_in_place(workload: Workload) -> bool:
    """Whether a copy of an operand for TMA might cost more than TMA saves. `mma` needs none."""
    problem = Problem.of(workload)
    may_be_copied = problem.itemsize == 4 or problem.left.width % 8 != 0 or problem.right.width % 8 != 0
    return may_be_copied and min(problem.rows, problem.columns, problem.depth) < 512 and spans_fit_int32(workload)


def hopper_default(workload: Workload, device: Device) -> dict[str, int] | None:
    if is_better_in_place(workload):
        return None
    problem = Problem.of(workload)
    tilings = _tilings(problem, device, _HOPPER, (128 // problem.itemsize, 32), (6, 4, 3, 2), sums=64)
    looping = (each._replace(persistent=each.jobs > device.units) for each in tilings)
    return _best(_estimates(hopper_fits, 8192 // problem.itemsize, looping, (*_KNOBS, "persistent", "cluster")))


def mma_estimates(workload: Workload, device: Device) -> Estimates:
    problem = Problem.of(workload)
    tilings = _tilings(problem, device, _MMA, (32, 64), (3, 4, 2), sums=128)
    return _estimates(mma_fits, 2048 // problem.itemsize, tilings, _KNOBS)


def mma_default(workload: Workload, device: Device) -> dict[str, int] | None:
    return _best(mma_estimates(workload, device))


def fma_estimates(workload: Workload, device: Device) -> Estimates:
    return _estimates(fma_fits, 64, _tilings(Problem.of(workload), device, _FMA, (16, 32), (3, 4, 2), sums=16), _KNOBS)


def fma_default(workload: Workload, device: Device) -> dict[str, int] | None:
    return _best(fma_estimates(workload, device))
