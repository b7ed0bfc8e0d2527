"""The output or the input's gradient, vectorised along the image. Any groups, and either layout."""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import Buffers
from ...sizes import ceil_div
from ..problem import problem_of
from .bands import VECTOR, Band, is_worth_threads
from .geometry import PlaneSizes, RowSizes
from .packing import Packed, origin, tap_offset
from .tensors import Floats, cpu_program, fill, source_and_result, tap_of, tasks, zero
from .vectors import lanes_at, spread, vector_at, zero_vectors


@dataclass
class Block:
    """The `depth` channels of the source that are packed, and a task's filters for them."""

    filters: Any
    first_filter: Any
    first_channel: Any
    depth: Any
    packed: Packed

    def factor(self, tile: Any, channel: Any, tap: Any, row: int) -> Any:
        return spread(self.filters[self.first_filter + tile, self.first_channel + channel, tap, row])

    def vector(self, channel: Any, offset: Any) -> Any:
        return vector_at(self.packed.floats[channel * self.packed.band.channel_floats + offset])


class Planes(PlaneSizes):
    @inline
    def pack_filters(self, buffers: Buffers, group: Any, chunk: Any, tile: Any) -> None:
        weight = Floats(self.problem, buffers, "weight")
        for source, tap, row in T.grid(*self.scratch[1:]):
            result = chunk * self.chunk + T.min(tile * self.tile + row, self.chunk - 1)
            value = weight.at(*self._channels(group, source, result), *tap_of(self.problem, tap))
            buffers["filters"][(group * self.chunks + chunk) * self.tiles + tile, source, tap, row] = value

    def _channels(self, group: Any, source: Any, result: Any) -> tuple[Any, Any]:
        if self.problem.direction == "input":
            return group * self.sources + source, result
        return group * self.results + result, source

    @inline
    def run(self, buffers: Buffers, sample: Any, group: Any, band: Any, chunk: Any) -> None:
        source, result = source_and_result(self.problem, buffers)
        packed = Packed(self.band, source, self.depth, False)
        totals = T.alloc_local((self.totals,), "float32")
        if self.depth < self.sources:
            fill(totals, totals.shape[0], zero)
        for block in T.serial(ceil_div(self.sources, self.depth)):
            depth = T.min(self.depth, self.sources - block * self.depth)
            packed.load(sample, group * self.sources + block * self.depth, depth, band * self.band.height)
            first_filter = (group * self.chunks + chunk) * self.tiles
            self.sum_block(Block(buffers["filters"], first_filter, block * self.depth, depth, packed), totals, band)
        first = (sample, group * self.results + chunk * self.chunk, band * self.band.height)
        self._write(buffers, result, self._interleaved(totals), first)

    @inline
    def sum_block(self, block: Block, totals: Any, band: Any) -> None:
        for down, across in T.grid(*self.phases):
            count, table = self._taps_of_phase(band, down, across)
            for position, tile in T.grid(self.band.length // self.band.lanes, self.tiles):
                sums, start = zero_vectors(self.tile, self.band.lanes // VECTOR), position * self.band.lanes
                for channel, entry in T.grid(block.depth, count):
                    for row, column, each in sums:
                        factor = block.factor(tile, channel, table[entry, 0], row)
                        each[0] += factor * block.vector(channel, table[entry, 1] + start + column * VECTOR)
                for row, column, each in sums:
                    plane = ((tile * self.tile + row) * self.phases[0] + down) * self.phases[1] + across
                    self.keep(totals, plane * self.band.length + start + column * VECTOR, each)

    @inline
    def keep(self, totals: Any, start: Any, register: Any) -> None:
        if self.depth < self.sources:
            register[0] += totals[lanes_at(start)]
        totals[lanes_at(start)] = register[0]

    @inline
    def _taps_of_phase(self, band: Any, down: Any, across: Any) -> Any:
        """How many there are, and a table of each one's number and offset."""
        rows, columns = self.band.rows, self.band.columns
        table = T.alloc_local((self.taps, 2), "int32")
        count = T.alloc_var("int32", init=0)
        for row, column in T.grid(rows.taps, columns.taps):
            y = origin(rows, band * self.band.height)[1] + down + row * rows.dilation
            x = origin(columns, 0)[1] + across + column * columns.dilation
            if T.And(y % rows.spread == 0, x % columns.spread == 0):
                table[count, 0] = row * columns.taps + column
                table[count, 1] = tap_offset(self.band, y // rows.spread, x // columns.spread)
                count += 1
        return (self.taps if rows.spread == columns.spread == 1 else count), table

    @inline
    def _interleaved(self, totals: Any) -> Any:
        """With the phases of each row merged."""
        length, phases = self.band.length, self.phases[1]
        merged = T.alloc_local(totals.shape, "float32") if phases > 1 else totals
        if phases > 1:
            for plane, position, phase in T.grid(self.chunk * self.phases[0], length, phases):
                merged[(plane * length + position) * phases + phase] = totals[
                    (plane * phases + phase) * length + position
                ]
        return merged

    @inline
    def _write(self, buffers: Buffers, result: Floats, totals: Any, first: tuple[Any, Any, Any]) -> None:
        if result.spec.strides:
            for row, column, channel in T.grid(self.band.height, self.band.columns.size, self.chunk):
                self._write_one(buffers, result, totals, first, channel, row, column)
        else:
            for channel, row, column in T.grid(self.chunk, self.band.height, self.band.columns.size):
                self._write_one(buffers, result, totals, first, channel, row, column)

    @inline
    def _write_one(
        self, buffers: Buffers, result: Floats, totals: Any, first: Any, channel: Any, row: Any, column: Any
    ) -> None:
        line = (channel * self.phases[0] + row % self.phases[0]) * self.band.length + row // self.phases[
            0
        ] * self.band.pitch
        value = T.alloc_var("float32", init=totals[line * self.phases[1] + column])
        if self.problem.bias:
            value += Floats(self.problem, buffers, "bias").at(first[1] + channel)
        result.store((first[0], first[1] + channel, first[2] + row, column), value)


class Rows(RowSizes, Planes):
    """For tall depthwise kernels. No channels share a load, so rows do: each is loaded once for a column of taps."""

    @inline
    def sum_block(self, block: Block, totals: Any, band: Any) -> None:
        rows, columns, pitch = self.band.rows, self.band.columns, self.band.pitch
        for tile, down, across in T.grid(self.tiles, self.band.height // self.height, self.across // self.width):
            sums, start = (
                zero_vectors(self.height, self.width),
                down * self.height * pitch + across * self.width * VECTOR,
            )
            for channel, shift in T.grid(block.depth, columns.taps):
                for tap in T.unroll(rows.taps, explicit=True):
                    for row, column, each in sums:
                        offset = start + (row + tap) * pitch + shift * columns.dilation + column * VECTOR
                        each[0] += block.factor(tile, channel, tap * columns.taps + shift, 0) * block.vector(
                            channel, offset
                        )
            for row, column, each in sums:
                self.keep(totals, tile * self.band.length + start + row * pitch + column * VECTOR, each)


def _program(own: Planes, device: Any) -> Any:
    problem, parallel = own.problem, is_worth_threads(own.problem, device)

    def body(buffers: Buffers) -> None:
        is_large = parallel and math.prod(own.scratch) >= 2**14
        tasks((problem.groups, own.chunks, own.tiles), is_large, lambda *index: own.pack_filters(buffers, *index))
        counts = (problem.batch, problem.groups, own.band.rows.size // own.band.height, own.chunks)
        tasks(counts, parallel, lambda *index: own.run(buffers, *index))

    return cpu_program(problem, body, filters=own.scratch)


def planes(workload: Any, device: Any, band: int, chunk: int, tile: int, vectors: int) -> Any:
    problem = problem_of(workload)
    return _program(Planes(problem, Band.of(problem, band, vectors * VECTOR), chunk, tile), device)


def rows(workload: Any, device: Any, band: int, height: int, vectors: int) -> Any:
    return _program(Rows(problem_of(workload), band, height, vectors), device)
