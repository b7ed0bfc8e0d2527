"""The sizes of the CPU strategies' tasks, which of their configs are valid, and their defaults."""

from __future__ import annotations

import math

from autotune import Device, Workload

from ...pieces.sizes import ceil_div
from ...pieces.types import Index
from ..problem import Problem, problem_of, supported
from .bands import VECTOR, Axis, Band, channels_of, divisor, divisors, even_share, is_worth_threads, parts_for, rounded

_REGISTERS = 24  # vectors that a tile's sums may take
_STACK_FLOATS = 3 << 17  # a task's buffers are on the stack, of which a thread may have only 2 MiB
_TOTAL_FLOATS = 1 << 16  # of a task's sums, so that they stay in L2


class PlaneSizes:
    """A task computes a band of `chunk` channels, from `depth` channels of the source at a time.

    A strided input's gradient has a phase for each remainder of its rows and columns, with only the taps that reach it.
    """

    def __init__(self, problem: Problem, band: Band, chunk: int, tile: int) -> None:
        self.problem, self.band, self.tile = problem, band, tile
        rows, columns = self.band.rows, self.band.columns
        self.phases = (min(rows.spread, self.band.height), min(columns.spread, columns.size))
        self.taps, plane = math.prod(problem.kernel), math.prod(self.phases) * self.band.length
        self.sources, self.results = channels_of(problem)
        self.chunk = divisor(self.results, min(chunk, _TOTAL_FLOATS // plane), 2 * _TOTAL_FLOATS // plane)
        self.depth = self.band.depth(self.sources)
        self.chunks, self.tiles = self.results // self.chunk, ceil_div(self.chunk, tile)
        self.totals = self.tiles * tile * plane
        self.stack = self.depth * self.band.channel_floats + self.totals * min(self.phases[1], 2) + 2 * self.taps
        self.scratch = (problem.groups * self.chunks * self.tiles, self.sources, self.taps, tile)
        self.counts = (problem.batch, problem.groups, rows.size // band.height, self.chunks)  # of the tasks


class SumSizes:
    """A task sums a part of the bands, for `chunk` output channels and `depth` input channels.

    An input channel and a tap make a column. `tile` output channels by `width` columns are summed in registers, and
    each sum is a vector until the task ends.
    """

    def __init__(self, problem: Problem, device: Device, band: int, chunk: int, tile: int, vectors: int) -> None:
        self.problem, self.band, self.tile = problem, Band.of(problem, band, VECTOR), tile
        self.taps, (self.inner, self.outer) = math.prod(problem.kernel), channels_of(problem)
        most = min(chunk, _TOTAL_FLOATS // max(self.band.length, self.taps * VECTOR))
        self.chunk = rounded(even_share(self.outer, most), tile)
        most = min(self.band.depth(self.inner), 2 * _TOTAL_FLOATS // (self.chunk * self.taps * VECTOR))
        self.depth = even_share(self.inner, most)
        self.width = even_share(self.depth * self.taps, vectors)
        self.columns = rounded(self.depth * self.taps, self.width)
        self.counts = (problem.groups, ceil_div(self.outer, self.chunk), ceil_div(self.inner, self.depth))
        self.bands, self.parallel = problem.out_size[0] // self.band.height, is_worth_threads(problem, device)
        self.parts = parts_for(device, math.prod(self.counts), problem.batch * self.bands) if self.parallel else 1
        self.stack = self.depth * self.band.channel_floats + self.chunk * (self.band.length + self.columns * VECTOR)
        self.scratch = (self.parts, *self.counts, self.chunk, self.columns)

    def place_of(self, out: Index, into: Index, tap: Index) -> tuple[Index, ...]:
        """Where a weight's sum is in each part of the scratch buffer."""
        group, outer = out // self.outer, out % self.outer
        return group, outer // self.chunk, into // self.depth, outer % self.chunk, into % self.depth * self.taps + tap


def _has_small_indices(workload: Workload) -> bool:
    return supported(workload) and all(spec.numel < 2**31 for spec in problem_of(workload).tensors.values())


def _pixels(problem: Problem) -> int:
    """Of one phase of the whole result, with its padding."""
    rows, columns = Axis.of(problem, 0), Axis.of(problem, 1)
    return ceil_div(rows.size, rows.spread) * columns.packed(columns.size)


def _is_useful_band(problem: Problem, band: int) -> bool:
    return 0 < band <= max(256, 4 * _pixels(problem) - 1)


def _fits(sizes: PlaneSizes | SumSizes) -> bool:
    return sizes.stack <= _STACK_FLOATS and math.prod(sizes.scratch) < 2**31


def planes_covers(workload: Workload, device: Device) -> bool:
    return _has_small_indices(workload) and planes_valid(workload, device, 256, 16, 1, 2)


def planes_valid(workload: Workload, device: Device, band: int, chunk: int, tile: int, vectors: int) -> bool:
    problem = problem_of(workload)
    channels = channels_of(problem)[1]
    if not (0 < tile <= channels and 0 < vectors * tile <= _REGISTERS):
        return False
    if not (_is_useful_band(problem, band) and 0 < chunk <= max(16, 4 * channels - 1)):
        return False
    if problem.direction == "weight":
        return _fits(SumSizes(problem, device, band, chunk, tile, vectors))
    return _fits(PlaneSizes(problem, Band.of(problem, band, vectors * VECTOR), chunk, tile))


def planes_default(workload: Workload) -> dict[str, int] | None:
    if pixels_covers(workload) or rows_covers(workload):
        return None
    problem = problem_of(workload)
    channels, pixels = channels_of(problem)[1], _pixels(problem)
    tile = 4 if channels >= 4 else 2 if channels >= 2 else 1
    vectors = 8 if tile == 1 and pixels > 512 else 4
    if problem.direction == "weight":  # the input's loads are unaligned, so more channels should share each
        tile, vectors = (6, 4) if channels >= 12 else (tile, 6)
    band, chunk = 1024 if pixels > 256 else 256, 64 if channels > 16 else 16
    return {"band": band, "chunk": chunk, "tile": tile, "vectors": vectors}


class RowSizes(PlaneSizes):
    """`height` rows of one channel, each of `width` vectors, are summed in registers."""

    def __init__(self, problem: Problem, band: int, height: int, vectors: int) -> None:
        super().__init__(problem, Band.of(problem, band, VECTOR, VECTOR), 16, 1)
        self.across = ceil_div(self.band.columns.size, VECTOR)
        self.height, self.width = divisor(self.band.height, height, 0), divisor(self.across, vectors, 0)


def rows_covers(workload: Workload) -> bool:
    """With fewer rows of taps there is too little to share, and with more too much to unroll."""
    problem = problem_of(workload)
    is_plain = problem.stride == (1, 1) and problem.dilation[0] == 1 and 4 <= problem.kernel[0] <= 16
    is_suited = is_plain and problem.depthwise and not problem.channels_last and problem.direction != "weight"
    return is_suited and _has_small_indices(workload) and rows_valid(workload, 256, 1, 1)


def rows_valid(workload: Workload, band: int, height: int, vectors: int) -> bool:
    problem = problem_of(workload)
    if not (_is_useful_band(problem, band) and min(height, vectors) > 0 and height * vectors <= _REGISTERS):
        return False
    return _fits(RowSizes(problem, band, height, vectors))


def rows_default(workload: Workload) -> dict[str, int]:
    return {"band": 1024 if _pixels(problem_of(workload)) > 256 else 256, "height": 8, "vectors": 2}


class PixelSizes:
    """`run` adjacent pixels share a window of the source, which is loaded once for each row of taps.

    The lanes are the output channels of `block` input channels, in all three directions.
    """

    def __init__(self, problem: Problem, run: int, lanes: int) -> None:
        self.problem, self.rows, self.columns = problem, Axis.of(problem, 0), Axis.of(problem, 1)
        self.multiplier, self.taps = problem.out_channels // problem.in_channels, math.prod(problem.kernel)
        self.run = max(each for each in divisors(self.columns.size) if each <= run)
        whole = (lanes // self.multiplier, VECTOR // self.multiplier, VECTOR // 2)  # vectors, or else any divisor
        exact = (block for block in whole if block and problem.in_channels % block == 0)
        self.block = next(exact, 0) or divisor(problem.in_channels, 4 * VECTOR, 64 * VECTOR)
        self.lanes, self.blocks = self.block * self.multiplier, problem.in_channels // self.block
        self.copies = 1 if problem.direction == "input" else self.multiplier  # lanes for a channel of the source
        step, dilation = self.columns.step, self.columns.dilation
        pairs = [(pixel, tap) for tap in range(self.columns.taps) for pixel in range(self.run)]
        offsets = [pixel * step + tap * dilation for pixel, tap in pairs]
        self.offsets = sorted(set(offsets))  # of the window's slots
        slots = {offset: slot for slot, offset in enumerate(self.offsets)}
        self.products = [(pixel, tap, slots[offset]) for (pixel, tap), offset in zip(pairs, offsets, strict=True)]
        self.stack = (len(self.offsets) + 2 * self.run + self.columns.taps) * self.lanes
        self.stack += self.taps * problem.out_channels * (problem.direction == "weight")


def pixels_covers(workload: Workload) -> bool:
    problem = problem_of(workload)
    is_suited = problem.depthwise and problem.channels_last
    return is_suited and _has_small_indices(workload) and pixels_valid(workload, 1, VECTOR)


def pixels_valid(workload: Workload, run: int, lanes: int) -> bool:
    """The products of a row of taps are unrolled, so they must be few."""
    problem = problem_of(workload)
    if run < 1 or not 0 < lanes <= max(VECTOR, problem.out_channels):
        return False
    sizes = PixelSizes(problem, run, lanes)
    return sizes.run > run // 2 and len(sizes.products) <= 128 and sizes.stack <= _STACK_FLOATS


def pixels_default(workload: Workload) -> dict[str, int]:
    problem = problem_of(workload)
    has_small_window = problem.kernel[1] <= 3 and problem.stride[1] == 1  # or two vectors a pixel would spill
    lanes = 2 * VECTOR if has_small_window and problem.out_channels % (2 * VECTOR) == 0 else VECTOR
    return {"run": next((run for run in (8, 4, 2) if pixels_valid(workload, run, lanes)), 1), "lanes": lanes}
