"""The `planes` strategy: vectors run along the image, and several channels share each load.

A task copies a band of the source into padded planes, where every tap is a fixed offset. The innermost loop then has
no tests of bounds and no conversions, and keeps a tile of sums in registers. It serves any groups, in either layout.
"""

import math

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.halves import widen
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..problem import problem_of
from .bands import VECTOR, Band, is_worth_threads
from .configs import PlaneSizes, SumSizes
from .packing import MANY_FLOATS, Packed, origin, pack_filters, tap_offset
from .tasks import tasks
from .tensors import Floats, clear, stored
from .totals import add_to_totals, new_totals, write_totals
from .vectors import SOURCE, lanes_at, spread, vector_at, zero_vectors


def planes(workload: Workload, device: Device, band: int, chunk: int, tile: int, vectors: int) -> PrimFunc:
    """The forward pass or the input's gradient. Registers hold `vectors` vectors of sums for `tile` channels."""
    problem = problem_of(workload)
    sizes = PlaneSizes(problem, Band.of(problem, band, vectors * VECTOR), chunk, tile)
    parallel = is_worth_threads(problem, device)
    height, length, lanes = sizes.band.height, sizes.band.length, sizes.band.lanes

    @T.prim_func
    def main(
        source: stored(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: stored(problem.weight),  # (K, C / groups, R, S)
        bias: stored(problem.bias),  # (K,)
        result: stored(problem.result),  # out (N, K, P, Q), or grad_input
        filters: T.Tensor(sizes.scratch, "float32"),  # (tiles, source's channels, taps, tile)
    ) -> None:
        sources, results = Floats(source, problem.source), Floats(result, problem.result)
        weights, biases = Floats(weight, problem.weight), Floats(bias, problem.bias) if problem.bias else None

        with T.attr(0, "pragma_import_c", SOURCE):
            pack_filters(sizes, weights, filters, parallel)

            for sample, group, band, chunk in tasks(*sizes.counts, parallel=parallel):
                packed = Packed(sizes.band, sources, sizes.depth, reused=False)
                totals = new_totals(sizes)
                for block in T.serial(ceil_div(sizes.sources, sizes.depth)):  # as many channels as stay in L2
                    depth = T.min(sizes.depth, sizes.sources - block * sizes.depth)
                    packed.load(sample, group * sizes.sources + block * sizes.depth, depth, band * height)
                    first = (group * sizes.chunks + chunk) * sizes.tiles
                    for down, across in T.grid(*sizes.phases):  # only a strided input gradient has more than one
                        count, taps = _taps_of_phase(sizes, band, down, across)
                        for position, own in T.grid(length // lanes, sizes.tiles):
                            sums, start = zero_vectors(tile, vectors), position * lanes
                            for channel, entry in T.grid(depth, count):
                                for i, j, each in sums:
                                    w = spread(filters[first + own, block * sizes.depth + channel, taps[entry, 0], i])
                                    each[0] += w * packed.vector(channel, taps[entry, 1] + start + j * VECTOR)
                            for i, j, each in sums:
                                plane = ((own * tile + i) * sizes.phases[0] + down) * sizes.phases[1] + across
                                add_to_totals(sizes, totals, plane * length + start + j * VECTOR, each)
                corner = (sample, group * sizes.results + chunk * sizes.chunk, band * height)
                write_totals(sizes, totals, biases, results, corner)

    return main


@T.macro
def _taps_of_phase(sizes: PlaneSizes, band: Index, down: Expr, across: Expr) -> tuple[Index, Buffer]:
    """How many taps reach a phase, and a table of each one's number and offset in a packed channel."""
    rows, columns = sizes.band.rows, sizes.band.columns
    table = T.alloc_local((sizes.taps, 2), "int32")
    count = T.alloc_var("int32", init=0)
    for row, column in T.grid(rows.taps, columns.taps):
        y = origin(rows, band * sizes.band.height)[1] + down + row * rows.dilation
        x = origin(columns, 0)[1] + across + column * columns.dilation
        if T.And(y % rows.spread == 0, x % columns.spread == 0):
            table[count, 0] = row * columns.taps + column
            table[count, 1] = tap_offset(sizes.band, y // rows.spread, x // columns.spread)
            count += 1
    return (sizes.taps if rows.spread == columns.spread == 1 else count), table


def weight_gradient(workload: Workload, device: Device, band: int, chunk: int, tile: int, vectors: int) -> PrimFunc:
    """Registers hold the sums of `tile` output channels by `vectors` columns. A column is an input channel's tap."""
    problem = problem_of(workload)
    sizes = SumSizes(problem, device, band, chunk, tile, vectors)
    inner, outer, columns, length = sizes.inner, sizes.outer, sizes.columns, sizes.band.length
    units = problem.batch * sizes.bands
    share = ceil_div(units, sizes.parts)
    is_large = math.prod(sizes.scratch) >= MANY_FLOATS

    @T.prim_func
    def main(
        grad_out: stored(problem.out),  # (N, K, P, Q)
        input: stored(problem.input),  # (N, C, H, W)
        grad_weight: stored(problem.weight),  # (K, C / groups, R, S)
        partials: T.Tensor(sizes.scratch, "float32"),  # for each task, (output channels, columns)
    ) -> None:
        inputs, gradients = Floats(input, problem.input), Floats(grad_out, problem.out)
        results = Floats(grad_weight, problem.weight)

        with T.attr(0, "pragma_import_c", SOURCE):
            for part, group, chunk, block in tasks(sizes.parts, *sizes.counts, parallel=sizes.parallel):
                packed = Packed(sizes.band, inputs, sizes.depth, reused=sizes.bands > 1)
                runs = T.alloc_local((sizes.chunk * length,), "float32")  # of `grad_out`; spare positions stay zero
                totals = T.alloc_local((sizes.chunk * columns * VECTOR,), "float32")
                clear(runs, sizes.chunk * length)
                clear(totals, sizes.chunk * columns * VECTOR)
                for turn in T.serial(share):
                    unit = part * share + turn
                    if unit < units:
                        sample, top = unit // sizes.bands, unit % sizes.bands * sizes.band.height
                        depth = T.min(sizes.depth, inner - block * sizes.depth)
                        packed.load(sample, group * inner + block * sizes.depth, depth, top)
                        for y, channel in T.grid(sizes.band.height, T.min(sizes.chunk, outer - chunk * sizes.chunk)):
                            for x in T.serial(sizes.band.columns.size):
                                value = gradients.at(sample, group * outer + chunk * sizes.chunk + channel, top + y, x)
                                runs[channel * length + y * sizes.band.pitch + x] = value
                        for down, across in T.grid(sizes.chunk // tile, columns // sizes.width):
                            _sum_tile(sizes, packed, runs, totals, down * tile, across * sizes.width)
                # Each sum has been a vector so far, since adding across its lanes is slow.
                for channel, column in T.grid(sizes.chunk, columns):
                    total = T.alloc_var("float32", init=0)
                    for lane in T.serial(VECTOR):
                        total += totals[(channel * columns + column) * VECTOR + lane]
                    partials[part, group, chunk, block, channel, column] = total

            for (out,) in tasks(problem.out_channels, parallel=sizes.parallel and is_large):
                for into, y, x in T.grid(inner, *problem.kernel):
                    total = T.alloc_var("float32", init=0)
                    for part in T.serial(sizes.parts):
                        total += partials[(part, *sizes.place_of(out, into, y * problem.kernel[1] + x))]
                    results.store((out, into, y, x), total)

            # The zero of a spare position may have met a NaN or an infinity.
            for (out,) in tasks(problem.out_channels, parallel=False):
                if _has_nan(results, out):
                    for into, y, x in T.grid(inner, *problem.kernel):
                        if T.isnan(results.at(out, into, y, x)):
                            results.store((out, into, y, x), _plain_sum(sizes, gradients, inputs, (out, into, y, x)))

    return main


@T.macro
def _has_nan(weights: Floats, out: Index) -> Expr:
    """Among an output channel's. It has no branch, so that g++ vectorises it."""
    size = math.prod(weights.spec.shape[1:])
    found = T.alloc_var("int32", init=0)
    for index in T.serial(size):
        found |= T.cast(T.isnan(widen(weights.flat[out * size + index], weights.spec.dtype)), "int32")
    return found != 0


@T.macro
def _plain_sum(sizes: SumSizes, gradients: Floats, inputs: Floats, entry: tuple[Index, ...]) -> Expr:
    """One weight's gradient. It stops at a NaN, so that many of them cost little."""
    (out, into, down, across), rows, columns = entry, sizes.band.rows, sizes.band.columns
    total = T.alloc_var("float64", init=0)
    for sample, row in T.grid(sizes.problem.batch, rows.size):
        if not T.isnan(total):
            for column in T.serial(columns.size):
                y = row * rows.step + rows.lead + down * rows.dilation
                x = column * columns.step + columns.lead + across * columns.dilation
                value = T.alloc_var("float32", init=0)
                if y >= 0 and y < rows.source_size and x >= 0 and x < columns.source_size:
                    value = inputs.at(sample, out // sizes.outer * sizes.inner + into, y, x)
                total += T.cast(value * gradients.at(sample, out, row, column), "float64")
    return T.cast(total, "float32")


@T.macro
def _sum_tile(sizes: SumSizes, packed: Packed, runs: Buffer, totals: Buffer, channel: Index, column: Index) -> None:
    """Adds a band's terms to the tile of totals that starts at this output channel and column."""
    sums, offsets = zero_vectors(sizes.tile, sizes.width), T.alloc_local((sizes.width,), "int32")
    for j in T.serial(sizes.width):
        offsets[j] = _offset_of(sizes, column + j)
    for position in T.serial(sizes.band.length // VECTOR):
        for i, j, each in sums:
            gradient = vector_at(runs[(channel + i) * sizes.band.length + position * VECTOR])
            each[0] += gradient * vector_at(packed.floats[offsets[j] + position * VECTOR])
    for i, j, each in sums:
        start = ((channel + i) * sizes.columns + column + j) * VECTOR
        totals[lanes_at(start)] = totals[lanes_at(start)] + each[0]


def _offset_of(sizes: SumSizes, column: Expr) -> Expr:
    """Where a column starts in the packed input. Spare columns repeat the last channel."""
    band, tap = sizes.band, column % sizes.taps
    down, across = tap // band.columns.taps * band.rows.dilation, tap % band.columns.taps * band.columns.dilation
    return T.min(column // sizes.taps, sizes.depth - 1) * band.channel_floats + tap_offset(band, down, across)
