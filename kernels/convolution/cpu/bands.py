"""How the CPU kernels divide a problem into tasks.

TileLang shares a grid among threads only if its stores tile the result exactly. So a knob is an upper limit, and the
size of a task is a divisor.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Device

from ...pieces.sizes import ceil_div
from ..problem import Problem

VECTOR = 16  # floats
_PACKED_FLOATS = 32768  # of the source, at a time: they stay in L2
_WORTH_THREADS = 2**17  # multiplications


@dataclass(frozen=True)
class Axis:
    """Position `i` of the result and tap `k` read the source at `(i * step + lead + k * dilation) / spread`.

    They read nothing where that is no whole number. An input's gradient is such a sum, with its taps reversed.
    """

    size: int
    source_size: int
    taps: int
    dilation: int
    step: int
    spread: int
    lead: int

    @classmethod
    def of(cls, problem: Problem, axis: int) -> Axis:
        inner, outer = problem.in_size[axis], problem.out_size[axis]
        taps, dilation, stride = problem.kernel[axis], problem.dilation[axis], problem.stride[axis]
        if problem.direction == "input":
            return cls(inner, outer, taps, dilation, 1, stride, problem.padding[axis] - (taps - 1) * dilation)
        return cls(outer, inner, taps, dilation, stride, 1, -problem.padding[axis])

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def source_phases(self) -> int:
        """A strided source is packed as one plane for each remainder, so that every tap reads adjacent elements."""
        return min(self.step, self.reach + 1)

    def packed(self, count: int) -> int:
        """The length of a phase of the source from which `count` positions are computed."""
        return ceil_div(count, self.spread) + (self.reach + 2 * (self.spread - 1)) // (self.step * self.spread)


@dataclass(frozen=True)
class Band:
    """Some rows of the result, as one run of positions. Each of its rows is as long as a padded row of the source."""

    rows: Axis
    columns: Axis
    height: int
    lanes: int  # the run's length is a multiple of this
    alignment: int  # and each row's, of this

    @classmethod
    def of(cls, problem: Problem, pixels: int, lanes: int, alignment: int = 1) -> Band:
        rows, columns = Axis.of(problem, 0), Axis.of(problem, 1)
        wanted = min(pixels * rows.spread // columns.packed(columns.size), _PACKED_FLOATS // columns.size)
        return cls(rows, columns, divisor(rows.size, wanted, 4 * wanted), lanes, alignment)

    @property
    def pitch(self) -> int:
        return rounded(self.columns.packed(self.columns.size), self.alignment)

    @property
    def length(self) -> int:
        used = (ceil_div(self.height, self.rows.spread) - 1) * self.pitch
        return rounded(used + ceil_div(self.columns.size, self.columns.spread), self.lanes)

    @property
    def phase_floats(self) -> int:
        return rounded(self.rows.packed(self.height) * self.pitch, VECTOR)

    @property
    def channel_floats(self) -> int:
        return self.rows.source_phases * self.columns.source_phases * self.phase_floats

    def depth(self, channels: int) -> int:
        """How many of the source's channels are packed at a time."""
        return even_share(channels, _PACKED_FLOATS // self.channel_floats)


def rounded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def divisors(size: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(size) + 1) if size % each == 0]
    return sorted({*small, *(size // each for each in small)})


def divisor(size: int, wanted: int, most: int) -> int:
    """The largest up to `wanted`. If that is far too small, the next one, unless it is over `most`."""
    below = max(each for each in divisors(size) if each <= max(wanted, 1))
    above = min((each for each in divisors(size) if each > below), default=below)
    return above if 4 * below <= wanted and above <= most else below


def channels_of(problem: Problem) -> tuple[int, int]:
    """Of a group: those of the source, and those of the result or of the output's gradient."""
    inner, outer = problem.in_channels // problem.groups, problem.out_channels // problem.groups
    return (outer, inner) if problem.direction == "input" else (inner, outer)


def is_worth_threads(problem: Problem, device: Device) -> bool:
    outputs = problem.batch * problem.out_channels * math.prod(problem.out_size)
    products = outputs * math.prod(problem.kernel) * problem.in_channels // problem.groups
    return device.units > 1 and products >= _WORTH_THREADS


def even_share(count: int, limit: int) -> int:
    return ceil_div(count, ceil_div(count, max(limit, 1)))


def parts_for(device: Device, tasks: int, most: int) -> int:
    """Into how many parts a weight's gradient splits its sums, so that the threads get even shares."""
    return 1 if tasks >= 8 * device.units else min(most, device.units // math.gcd(tasks, device.units))
