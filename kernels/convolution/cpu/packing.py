"""Copies a band of a source into padded float32 planes, in which each tap is a fixed offset."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from ...sizes import ceil_div
from .bands import Axis, Band
from .tensors import Floats, fill, zero


def origin(axis: Axis, start: Any) -> tuple[Any, Any]:
    """The source's position for the first tap of `start`, as a quotient and a remainder."""
    shifted = start * axis.step + axis.lead % axis.spread
    return shifted // axis.spread + axis.lead // axis.spread, shifted % axis.spread


def tap_offset(band: Band, down: Any, across: Any) -> Any:
    """Within a packed channel, of what lies so many of the source's rows and columns from the origin."""
    rows, columns = band.rows, band.columns
    phase = down % rows.step * columns.source_phases + across % columns.step
    return phase * band.phase_floats + down // rows.step * band.pitch + across // columns.step


class Packed:
    """Its padding stays zero, unless it is `reused` for other rows."""

    def __init__(self, band: Band, source: Floats, depth: int, reused: bool) -> None:
        self.band, self.source, self.reused = band, source, reused
        # The last positions of a run are spare, and read past the last plane.
        size = depth * band.channel_floats + band.lanes
        self.floats = T.alloc_local((size,), "float32")
        fill(self.floats, size, zero)

    @inline
    def load(self, sample: Any, first_channel: Any, channels: Any, first_row: Any) -> None:
        rows = self.band.rows
        if self.source.spec.strides:  # all channels of a row, while it is in cache
            for line, phase, channel in T.grid(rows.packed(self.band.height), rows.source_phases, channels):
                self._load_row(sample, first_channel, channel, first_row, line, phase)
        else:
            for channel, line, phase in T.grid(channels, rows.packed(self.band.height), rows.source_phases):
                self._load_row(sample, first_channel, channel, first_row, line, phase)

    @inline
    def _load_row(self, sample: Any, first_channel: Any, channel: Any, first_row: Any, line: Any, phase: Any) -> None:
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
                fill(self.floats, count, zero, start + offset)

    def _spans(self) -> list[tuple[int, int, int]]:
        """For each phase of a row, what is no padding: its offset, its length and its first column in the source."""
        band, step, spans = self.band, self.band.columns.step, []
        for phase in range(band.columns.source_phases):
            column = origin(band.columns, 0)[0] + phase
            first, end = max(ceil_div(-column, step), 0), ceil_div(band.columns.source_size - column, step)
            if (count := min(end, band.pitch) - first) > 0:
                spans.append((phase * band.phase_floats + first, count, column + first * step))
        return spans
