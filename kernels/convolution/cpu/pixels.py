"""Channels-last depthwise convolutions, vectorised across channels and read in place."""

import math
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import Buffers, assign
from ...sizes import ceil_div
from ..problem import problem_of
from .bands import Axis, is_worth_threads, parts_for
from .geometry import PixelSizes
from .tensors import Floats, add_parts, cpu_program, fill, source_and_result, tap_of, tasks, zero


def _zero(*_: Any) -> Any:
    """Negative, or g++ makes a `memset` of the loop, and expands that one float at a time."""
    return T.reinterpret(T.uint32(1 << 31), "float32")


def registers(count: int, lanes: int) -> list[Any]:
    return [T.alloc_local((lanes,), "float32") for _ in range(count)]


class Pixels(PixelSizes):
    def _place(self, axis: Axis, position: Any, offset: Any) -> tuple[Any, Any]:
        """Whether the source has an element there, and its index."""
        shifted = position * axis.step + offset + axis.lead % axis.spread
        index = shifted // axis.spread + axis.lead // axis.spread
        return T.And(shifted % axis.spread == 0, T.And(index >= 0, index < axis.source_size)), index

    def _each(self, count: int) -> Any:
        """Unrolled, so that what it loads stays in registers. TileLang is slow to simplify copies of a conversion."""
        return T.unroll(count, explicit=True) if self.problem.dtype == "float32" else T.serial(count)

    @inline
    def _window(self, source: Floats, sample: Any, block: Any, row: Any, first: Any) -> Any:
        window = T.alloc_local((len(self.offsets), self.lanes), "float32")
        offsets = T.alloc_local((1, len(self.offsets)), "int32")
        assign(offsets, 0, self.offsets)
        for slot in self._each(len(self.offsets)):
            inside, column = self._place(self.columns, first, offsets[0, slot])
            for lane in T.serial(self.lanes):  # not under an `else`, where g++ would not think it worth vectorising
                window[slot, lane] = _zero()
            if inside:
                for channel, copy in T.grid(self.lanes // self.copies, self.copies):
                    first_channel = block * (self.lanes // self.copies)
                    window[slot, channel * self.copies + copy] = source.at(sample, first_channel + channel, row, column)
        return window

    @inline
    def pack_filters(self, buffers: Buffers) -> None:
        """By tap, and then the bias."""
        problem, filters, weight = self.problem, buffers["filters"], Floats(self.problem, buffers, "weight")
        for channel in T.serial(problem.out_channels):
            for tap in T.serial(self.taps):
                filters[tap, channel] = weight.at(channel, 0, *tap_of(problem, tap))
            filters[self.taps, channel] = Floats(problem, buffers, "bias").at(channel) if problem.bias else T.float32(0)

    def _ahead(self, passed: Any, source: Floats, result: Floats, sample: Any, row: Any, turn: Any) -> Any:
        """Each turn fetches a piece of what the next row adds. The hardware finds no pattern in blocks of channels."""
        rows, turns = self.rows, self.columns.size // self.run * self.blocks
        length = source.spec.shape[1] * self.columns.source_size
        piece = ceil_div(length * min(rows.step, rows.reach + 1), turns * rows.spread)
        newest = (
            (sample * rows.source_size * rows.spread + row * rows.step) + rows.lead + max(rows.reach + 1, rows.step)
        )
        passed = source.reading_ahead(passed, T.cast(newest, "int64") * (length // rows.spread) + turn * piece, piece)
        piece = result.spec.shape[1] * self.columns.size // turns
        return result.reading_ahead(passed, ((sample * rows.size + row + 1) * turns + turn) * T.int64(piece), piece)

    @inline
    def write_row(self, filters: Any, source: Floats, result: Floats, sample: Any, row: Any) -> None:
        for run, block in T.grid(self.columns.size // self.run, self.blocks):
            sums, first = registers(self.run, self.lanes), block * self.lanes
            bias = T.alloc_var(
                "int32", init=self._ahead(self.taps, source, result, sample, row, run * self.blocks + block)
            )
            for lane in T.serial(self.lanes):
                for each in sums:
                    each[lane] = filters[bias, first + lane]
            for down in T.serial(self.rows.taps):
                inside, line = self._place(self.rows, row, down * self.rows.dilation)
                if inside:
                    window = self._window(source, sample, block, line, run * self.run)
                    for lane in T.serial(self.lanes):
                        for pixel, tap, offset in self.products:
                            factor = filters[down * self.columns.taps + tap, first + lane]
                            sums[pixel][lane] += window[self.offsets.index(offset), lane] * factor
            self._write_run(result, sums, sample, block, row, run * self.run)

    @inline
    def _write_run(self, result: Floats, sums: list[Any], sample: Any, block: Any, row: Any, first: Any) -> None:
        """Through one buffer, since TileLang's proof allows only one statement that stores to the result."""
        count = self.block if self.problem.direction == "input" else self.lanes
        values = T.alloc_local((self.run, count), "float32")
        for lane in T.serial(count):
            for pixel, each in enumerate(sums):
                values[pixel, lane] = _total(each, lane, self.lanes // count)
        for pixel, lane in T.grid(self.run, count):
            result.store((sample, block * count + lane, row, first + pixel), values[pixel, lane])

    @inline
    def sum_part(self, buffers: Buffers, part: Any, share: int) -> None:
        """`share` rows of the output's gradient."""
        height, channels = self.rows.size, self.problem.out_channels
        totals = T.alloc_local((math.prod(self.problem.kernel) * channels,), "float32")
        fill(totals, totals.shape[0], zero)
        for turn, down in T.grid(share, self.rows.taps):
            sample, row = (part * share + turn) // height, (part * share + turn) % height
            inside, line = self._place(self.rows, row, down * self.rows.dilation)
            if T.And(sample < self.problem.batch, inside):
                for block in T.serial(self.blocks):
                    for tap, each in enumerate(self._sum_row(buffers, sample, block, row, line)):
                        for lane in T.serial(self.lanes):
                            totals[(down * self.columns.taps + tap) * channels + block * self.lanes + lane] += each[
                                lane
                            ]
        for index in T.serial(totals.shape[0]):
            buffers["partials"][part, index] = totals[index]

    @inline
    def _sum_row(self, buffers: Buffers, sample: Any, block: Any, row: Any, line: Any) -> Any:
        gradient, sums = Floats(self.problem, buffers, "grad_out"), registers(self.columns.taps, self.lanes)
        for each in sums:
            fill(each, self.lanes, _zero)
        for run in T.serial(self.columns.size // self.run):
            window = self._window(Floats(self.problem, buffers, "input"), sample, block, line, run * self.run)
            factors = T.alloc_local((self.run, self.lanes), "float32")
            for pixel in self._each(self.run):
                for lane in T.serial(self.lanes):
                    factors[pixel, lane] = gradient.at(sample, block * self.lanes + lane, row, run * self.run + pixel)
            for lane in T.serial(self.lanes):
                for pixel, tap, offset in self.products:
                    sums[tap][lane] += window[self.offsets.index(offset), lane] * factors[pixel, lane]
        return sums


def _total(sums: Any, lane: Any, count: int) -> Any:
    return sum((sums[lane * count + copy] for copy in range(1, count)), sums[lane * count])


def pixels(workload: Any, device: Any, run: int, lanes: int) -> Any:
    problem = problem_of(workload)
    own, parallel = Pixels(problem, run, lanes), is_worth_threads(problem, device)
    taps, channels, rows = math.prod(problem.kernel), problem.out_channels, problem.batch * own.rows.size

    def gather(buffers: Buffers) -> None:
        tasks((1,), False, lambda _: own.pack_filters(buffers))
        images = source_and_result(problem, buffers)
        for each in images:
            each.locate()
        tasks(
            (problem.batch, own.rows.size), parallel, lambda *index: own.write_row(buffers["filters"], *images, *index)
        )

    if problem.direction != "weight":
        return cpu_program(problem, gather, filters=(taps + 1, channels))
    parts = parts_for(device, 1, rows) if parallel else 1

    def reduce(buffers: Buffers) -> None:
        tasks((parts,), parallel, lambda part: own.sum_part(buffers, part, ceil_div(rows, parts)))
        add_parts(
            problem,
            buffers,
            parts,
            False,
            lambda part, channel, _, tap: buffers["partials"][part, tap * channels + channel],
        )

    return cpu_program(problem, reduce, partials=(parts, taps * channels))
