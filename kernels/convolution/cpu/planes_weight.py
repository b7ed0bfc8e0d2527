"""The weight's gradient, vectorised along the image. Any groups, and either layout."""

import math
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.program import Buffers
from ...sizes import ceil_div
from ..problem import problem_of
from .bands import VECTOR
from .geometry import SumSizes
from .packing import Packed, tap_offset
from .tensors import Floats, add_parts, cpu_program, fill, tasks, zero
from .vectors import lanes_at, vector_at, zero_vectors


class Sums(SumSizes):
    @inline
    def run(self, buffers: Buffers, part: Any, group: Any, chunk: Any, block: Any) -> None:
        packed = Packed(self.band, Floats(self.problem, buffers, "input"), self.depth, self.bands > 1)
        gradients = T.alloc_local((self.chunk * self.band.length,), "float32")
        totals = T.alloc_local((self.chunk * self.columns * VECTOR,), "float32")
        fill(gradients, gradients.shape[0], zero)
        fill(totals, totals.shape[0], zero)
        share = ceil_div(self.problem.batch * self.bands, self.parts)
        for turn in T.serial(share):
            unit = part * share + turn
            if unit < self.problem.batch * self.bands:
                sample, row = unit // self.bands, unit % self.bands * self.band.height
                depth = T.min(self.depth, self.inner - block * self.depth)
                packed.load(sample, group * self.inner + block * self.depth, depth, row)
                self._load_gradients(Floats(self.problem, buffers, "grad_out"), gradients, sample, group, chunk, row)
                for tile, columns in T.grid(self.chunk // self.tile, self.columns // self.width):
                    self._sum_tile(packed, gradients, totals, tile * self.tile, columns * self.width)
        for channel, column in T.grid(self.chunk, self.columns):
            total = T.alloc_var("float32", init=0)
            for lane in T.serial(VECTOR):
                total += totals[(channel * self.columns + column) * VECTOR + lane]
            buffers["partials"][part, group, chunk, block, channel, column] = total

    @inline
    def _load_gradients(self, source: Floats, gradients: Any, sample: Any, group: Any, chunk: Any, row: Any) -> None:
        """The spare positions of a run stay zero."""
        band = self.band
        for line, channel in T.grid(band.height, T.min(self.chunk, self.outer - chunk * self.chunk)):
            for column in T.serial(band.columns.size):
                value = source.at(sample, group * self.outer + chunk * self.chunk + channel, row + line, column)
                gradients[channel * band.length + line * band.pitch + column] = value

    def _offset(self, column: Any) -> Any:
        band, tap = self.band, column % self.taps
        down, across = tap // band.columns.taps * band.rows.dilation, tap % band.columns.taps * band.columns.dilation
        return T.min(column // self.taps, self.depth - 1) * band.channel_floats + tap_offset(band, down, across)

    @inline
    def _sum_tile(self, packed: Packed, gradients: Any, totals: Any, channel: Any, first: Any) -> None:
        sums, offsets = zero_vectors(self.tile, self.width), T.alloc_local((self.width,), "int32")
        fill(offsets, self.width, lambda column: self._offset(first + column))
        for position in T.serial(self.band.length // VECTOR):
            for row, column, each in sums:
                gradient = vector_at(gradients[(channel + row) * self.band.length + position * VECTOR])
                each[0] += gradient * vector_at(packed.floats[offsets[column] + position * VECTOR])
        for row, column, each in sums:
            start = ((channel + row) * self.columns + first + column) * VECTOR
            totals[lanes_at(start)] = totals[lanes_at(start)] + each[0]

    def partial(self, buffers: Buffers, part: Any, channel: Any, inner: Any, tap: Any) -> Any:
        group, outer = channel // self.outer, channel % self.outer
        task = (part, group, outer // self.chunk, inner // self.depth)
        return buffers["partials"][(*task, outer % self.chunk, inner % self.depth * self.taps + tap)]


def planes(workload: Any, device: Any, band: int, chunk: int, tile: int, vectors: int) -> Any:
    problem = problem_of(workload)
    own = Sums(problem, device, band, chunk, tile, vectors)

    def body(buffers: Buffers) -> None:
        tasks((own.parts, *own.counts), own.parallel, lambda *index: own.run(buffers, *index))
        is_large = own.parallel and math.prod(own.scratch) >= 2**14
        add_parts(problem, buffers, own.parts, is_large, lambda *index: own.partial(buffers, *index))

    return cpu_program(problem, body, partials=own.scratch)
