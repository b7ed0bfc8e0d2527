"""The `pixels` strategy, for depthwise convolutions with channels last: vectors run across the channels.

A pixel's channels are adjacent, so the source is read where it lies, with no packed copy. A run of adjacent pixels
loads its window of a row once, for all its taps in that row. Loops over lanes are innermost, and g++ vectorises them.
"""

from collections.abc import Iterable

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import assign
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..problem import problem_of
from .bands import Axis, is_worth_threads, parts_for
from .configs import PixelSizes
from .tasks import tasks
from .tensors import Floats, clear, stored, tap_of
from .vectors import SOURCE


def pixels(workload: Workload, device: Device, run: int, lanes: int) -> PrimFunc:
    """The forward pass or the input's gradient, with a task for each row of the result."""
    problem = problem_of(workload)
    sizes = PixelSizes(problem, run, lanes)
    run, lanes, rows, columns, taps = sizes.run, sizes.lanes, sizes.rows, sizes.columns, sizes.taps
    written = sizes.block if problem.direction == "input" else lanes  # an input channel sums its output channels

    @T.prim_func
    def main(
        source: stored(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: stored(problem.weight),  # (K, 1, R, S)
        bias: stored(problem.bias),  # (K,)
        result: stored(problem.result),  # out (N, K, P, Q), or grad_input
        filters: T.Tensor((taps + 1, problem.out_channels), "float32"),  # a row for each tap, and one for the bias
    ) -> None:
        sources, results = Floats(source, problem.source), Floats(result, problem.result)
        weights, biases = Floats(weight, problem.weight), Floats(bias, problem.bias) if problem.bias else None

        with T.attr(0, "pragma_import_c", SOURCE):
            for _ in tasks(1, parallel=False):
                for channel in T.serial(problem.out_channels):
                    for tap in T.serial(taps):
                        filters[tap, channel] = weights.at(channel, 0, *tap_of(problem, tap))
                    filters[taps, channel] = biases.at(channel) if biases else T.float32(0)

            sources.take_address()
            results.take_address()
            for sample, row in tasks(problem.batch, rows.size, parallel=is_worth_threads(problem, device)):
                for across, block in T.grid(columns.size // run, sizes.blocks):
                    sums, first = _registers(run, lanes), block * lanes
                    # `bias_row` is `taps`, passed through the calls that prefetch for the next row.
                    ahead = (sources, results, sample, row, across * sizes.blocks + block)
                    bias_row = T.alloc_var("int32", init=_reading_ahead(sizes, taps, *ahead))
                    for lane in T.serial(lanes):
                        for each in sums:
                            each[lane] = filters[bias_row, first + lane]

                    for down in T.serial(rows.taps):
                        inside, line = _place(rows, row, down * rows.dilation)
                        if inside:
                            window = _load_window(sizes, sources, sample, block, line, across * run)
                            for lane in T.serial(lanes):
                                for pixel, tap, slot in sizes.products:
                                    factor = filters[down * columns.taps + tap, first + lane]
                                    sums[pixel][lane] += window[slot, lane] * factor

                    # Through one buffer: TileLang runs tasks in parallel only if one statement stores to the result.
                    left = across * run
                    values = T.alloc_local((run, written), "float32")
                    for lane in T.serial(written):
                        for pixel, each in enumerate(sums):
                            values[pixel, lane] = _total(each, lane, lanes // written)
                    for pixel, lane in T.grid(run, written):
                        results.store((sample, block * written + lane, row, left + pixel), values[pixel, lane])

    return main


def weight_gradient(workload: Workload, device: Device, run: int, lanes: int) -> PrimFunc:
    """Each task sums over its share of the rows of `grad_out`, and one last task adds the parts."""
    problem = problem_of(workload)
    sizes = PixelSizes(problem, run, lanes)
    run, lanes, rows, columns, channels = sizes.run, sizes.lanes, sizes.rows, sizes.columns, problem.out_channels
    parallel, count = is_worth_threads(problem, device), sizes.taps * channels
    parts = parts_for(device, 1, problem.batch * rows.size) if parallel else 1
    share = ceil_div(problem.batch * rows.size, parts)

    @T.prim_func
    def main(
        grad_out: stored(problem.out),  # (N, K, P, Q)
        input: stored(problem.input),  # (N, C, H, W)
        grad_weight: stored(problem.weight),  # (K, 1, R, S)
        partials: T.Tensor((parts, count), "float32"),  # for each part, (taps, K)
    ) -> None:
        inputs, gradients = Floats(input, problem.input), Floats(grad_out, problem.out)
        results = Floats(grad_weight, problem.weight)

        with T.attr(0, "pragma_import_c", SOURCE):
            for (part,) in tasks(parts, parallel=parallel):
                totals = T.alloc_local((count,), "float32")
                clear(totals, count)
                for turn, down in T.grid(share, rows.taps):
                    sample, row = (part * share + turn) // rows.size, (part * share + turn) % rows.size
                    inside, line = _place(rows, row, down * rows.dilation)
                    if T.And(sample < problem.batch, inside):
                        for block in T.serial(sizes.blocks):
                            sums = _registers(columns.taps, lanes)  # of one row of taps
                            for each in sums:
                                for lane in T.serial(lanes):
                                    each[lane] = _zero()
                            for across in T.serial(columns.size // run):
                                window = _load_window(sizes, inputs, sample, block, line, across * run)
                                factors = T.alloc_local((run, lanes), "float32")
                                for pixel in _loop(sizes, run):
                                    for lane in T.serial(lanes):
                                        index = (sample, block * lanes + lane, row, across * run + pixel)
                                        factors[pixel, lane] = gradients.at(*index)
                                for lane in T.serial(lanes):
                                    for pixel, tap, slot in sizes.products:
                                        sums[tap][lane] += window[slot, lane] * factors[pixel, lane]
                            for tap, each in enumerate(sums):
                                for lane in T.serial(lanes):
                                    totals[(down * columns.taps + tap) * channels + block * lanes + lane] += each[lane]
                for entry in T.serial(count):
                    partials[part, entry] = totals[entry]

            for (channel,) in tasks(channels, parallel=False):
                for inner, y, x in T.grid(1, *problem.kernel):
                    total = T.alloc_var("float32", init=0)
                    for part in T.serial(parts):
                        total += partials[part, (y * columns.taps + x) * channels + channel]
                    results.store((channel, inner, y, x), total)

    return main


@T.macro
def _load_window(sizes: PixelSizes, sources: Floats, sample: Index, block: Expr, row: Expr, left: Index) -> Buffer:
    """The pixels of a row of the source under the run that starts at `left`, with zeros for padding."""
    slots, channels = len(sizes.offsets), sizes.lanes // sizes.copies
    window = T.alloc_local((slots, sizes.lanes), "float32")
    offsets = T.alloc_local((1, slots), "int32")
    assign(offsets, 0, sizes.offsets)
    for slot in _loop(sizes, slots):
        inside, column = _place(sizes.columns, left, offsets[0, slot])
        for lane in T.serial(sizes.lanes):  # not under an `else`, where g++ would not think it worth vectorising
            window[slot, lane] = _zero()
        if inside:
            for channel, copy in T.grid(channels, sizes.copies):
                first = block * channels
                window[slot, channel * sizes.copies + copy] = sources.at(sample, first + channel, row, column)
    return window


def _place(axis: Axis, position: Index, offset: Index) -> tuple[Expr, Index]:
    """Whether the source has an element at this offset from a position of the result, and its index."""
    shifted = position * axis.step + offset + axis.lead % axis.spread
    index = shifted // axis.spread + axis.lead // axis.spread
    return T.And(shifted % axis.spread == 0, T.And(index >= 0, index < axis.source_size)), index


def _loop(sizes: PixelSizes, count: int) -> Iterable[Expr]:
    """Unrolled, so that what it loads stays in registers. But TileLang is slow to simplify copies of a conversion."""
    return T.unroll(count, explicit=True) if sizes.problem.dtype == "float32" else T.serial(count)


def _registers(count: int, lanes: int) -> list[Buffer]:
    return [T.alloc_local((lanes,), "float32") for _ in range(count)]


def _zero() -> Expr:
    """Negative, or g++ makes a `memset` of the loop, and expands that one float at a time."""
    return T.reinterpret(T.uint32(1 << 31), "float32")


def _total(sums: Buffer, lane: Expr, count: int) -> Expr:
    return sum((sums[lane * count + copy] for copy in range(1, count)), sums[lane * count])


def _reading_ahead(
    sizes: PixelSizes, passed: Index, sources: Floats, results: Floats, sample: Index, row: Index, turn: Expr
) -> Expr:
    """Each turn fetches a piece of what the next row adds. The hardware finds no pattern in blocks of channels."""
    rows, columns = sizes.rows, sizes.columns
    turns, length = columns.size // sizes.run * sizes.blocks, sources.spec.shape[1] * columns.source_size
    piece = ceil_div(length * min(rows.step, rows.reach + 1), turns * rows.spread)
    newest = sample * rows.source_size * rows.spread + row * rows.step + rows.lead + max(rows.reach + 1, rows.step)
    passed = sources.reading_ahead(passed, T.cast(newest, "int64") * (length // rows.spread) + turn * piece, piece)
    piece = results.spec.shape[1] * columns.size // turns
    return results.reading_ahead(passed, ((sample * rows.size + row + 1) * turns + turn) * T.int64(piece), piece)
