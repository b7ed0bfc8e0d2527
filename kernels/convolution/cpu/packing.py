"""Float32 copies of the operands, laid out for the innermost loops."""

import math

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index
from .bands import Axis, Band
from .configs import PlaneSizes
from .tasks import tasks
from .tensors import Floats, clear, tap_of
from .vectors import vector_at

MANY_FLOATS = 2**14
"""From this size on, a pass over a weight is worth threads."""


@T.macro
def pack_filters(sizes: PlaneSizes, weights: Floats, filters: Buffer, parallel: bool) -> None:
    """In the order in which a tile of channels reads them. A last tile that is not full repeats its last channel."""
    problem, parallel = sizes.problem, parallel and math.prod(sizes.scratch) >= MANY_FLOATS
    for group, chunk, tile in tasks(problem.groups, sizes.chunks, sizes.tiles, parallel=parallel):
        for source, tap, row in T.grid(sizes.sources, sizes.taps, sizes.tile):
            result = chunk * sizes.chunk + T.min(tile * sizes.tile + row, sizes.chunk - 1)
            if problem.direction == "input":
                value = weights.at(group * sizes.sources + source, result, *tap_of(problem, tap))
            else:
                value = weights.at(group * sizes.results + result, source, *tap_of(problem, tap))
            filters[(group * sizes.chunks + chunk) * sizes.tiles + tile, source, tap, row] = value


def origin(axis: Axis, start: Index) -> tuple[Index, Index]:
    """The source's position for the first tap of `start`, as a quotient and a remainder."""
    shifted = start * axis.step + axis.lead % axis.spread
    return shifted // axis.spread + axis.lead // axis.spread, shifted % axis.spread


def tap_offset(band: Band, down: Index, across: Index) -> Index:
    """Within a packed channel, of what lies so many of the source's rows and columns from the origin."""
    rows, columns = band.rows, band.columns
    phase = down % rows.step * columns.source_phases + across % columns.step
    return phase * band.phase_floats + down // rows.step * band.pitch + across // columns.step


class Packed:
    """A band of `depth` channels of a source, as padded planes in which each tap is a fixed offset.

    The padding is written once, unless the planes are `reused` for other rows.
    """

    def __init__(self, band: Band, source: Floats, depth: int, reused: bool) -> None:
        self.band, self.source, self.reused = band, source, reused
        # The last positions of a run are spare, and read past the last plane.
        size = depth * band.channel_floats + band.lanes
        self.floats = T.alloc_local((size,), "float32")
        clear(self.floats, size)

    def vector(self, channel: Index, offset: Index) -> Expr:
        return vector_at(self.floats[channel * self.band.channel_floats + offset])

    @inline
    def load(self, sample: Index, first_channel: Index, channels: Index, first_row: Index) -> None:
        rows = self.band.rows
        if self.source.spec.strides:  # all channels of a row, while it is in cache
            for line, phase, channel in T.grid(rows.packed(self.band.height), rows.source_phases, channels):
                self._load_row(sample, first_channel, channel, first_row, line, phase)
        else:
            for channel, line, phase in T.grid(channels, rows.packed(self.band.height), rows.source_phases):
                self._load_row(sample, first_channel, channel, first_row, line, phase)

    @inline
    def _load_row(
        self, sample: Index, first_channel: Index, channel: Index, first_row: Index, line: Index, phase: Index
    ) -> None:
        band = self.band
        row = origin(band.rows, first_row)[0] + line * band.rows.step + phase
        start = (
            channel * band.channel_floats + phase * band.columns.source_phases * band.phase_floats + line * band.pitch
        )
        if T.And(row >= 0, row < band.rows.source_size):
            for offset, count, column in self._spans():
                for index in T.serial(count):
                    position = (sample, first_channel + channel, row, column + index * band.columns.step)
                    self.floats[start + offset + index] = self.source.at(*position)
        elif self.reused:
            for offset, count, _ in self._spans():
                clear(self.floats, count, start + offset)

    def _spans(self) -> list[tuple[int, int, int]]:
        """For each phase of a row, what is no padding: its offset, its length and its first column in the source."""
        band, step, spans = self.band, self.band.columns.step, []
        for phase in range(band.columns.source_phases):
            column = origin(band.columns, 0)[0] + phase
            first, end = max(ceil_div(-column, step), 0), ceil_div(band.columns.source_size - column, step)
            if (count := min(end, band.pitch) - first) > 0:
                spans.append((phase * band.phase_floats + first, count, column + first * step))
        return spans
