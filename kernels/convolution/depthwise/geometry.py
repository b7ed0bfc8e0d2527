"""How the kernels divide a convolution among threads. No TileLang here."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from autotune import TensorSpec

from ...sizes import WARP, ceil_div
from .stencil import WIDEST_ACCESS, Stencil

_MOST_SHARED_WEIGHTS = 72  # in one thread, of the output channels that share an input channel


@dataclass(frozen=True)
class Patch:
    """What a thread touches of one row of a tensor: `channels` adjacent ones, in the columns of `window`.

    In memory that is `lines` runs of `length` elements: a line is a column if channels are last, and else a channel.
    """

    spec: TensorSpec
    channels_last: bool
    channels: int
    window: range
    advance: int  # columns from one thread to the next

    @property
    def width(self) -> int:
        """Of the widest access that is always aligned, and never crosses an edge."""
        runs = (self.channels,) if self.channels_last else (self.spec.shape[3], self.advance)
        return math.gcd(WIDEST_ACCESS // self.spec.itemsize, *runs)

    @property
    def origin(self) -> int:
        return self.window.start - (0 if self.channels_last else self.window.start % self.width)

    @property
    def lines(self) -> int:
        return len(self.window) if self.channels_last else self.channels

    @property
    def length(self) -> int:
        used = self.channels if self.channels_last else self.window.stop - self.origin
        return ceil_div(used, self.width) * self.width

    @property
    def accesses(self) -> tuple[tuple[int, int, int], ...]:
        """Start, count and width of those that fill a line. At its ends they are narrower, which saves registers."""
        width, length = self.width, self.length
        if self.channels_last or length == width:
            return ((0, length // width, width),)
        word = min(width, 4 // self.spec.itemsize)
        needed = (self.origin + width - self.window.start, self.window.stop - (self.origin + length - width))
        left, right = (max(word, 1 << (count - 1).bit_length()) for count in needed)
        runs = ((width - left, 1, left), (width, length // width - 2, width), (length - width, 1, right))
        return tuple(run for run in runs if run[1])

    @property
    def registers(self) -> int:
        return self.lines * sum(count * ceil_div(width * self.spec.itemsize, 4) for _, count, width in self.accesses)


@dataclass(frozen=True)
class Walk:
    """A thread keeps `channels` input channels and a tile of columns, and walks down a strip of about `rows` steps.

    It loads the rows of `steps` steps together; with `prefetch`, while it works on the ones before.
    """

    stencil: Stencil
    threads: int
    channels: int
    columns: int
    rows: int
    steps: int
    prefetch: bool

    @cached_property
    def fan(self) -> int:
        """The output channels that a thread keeps for each input channel. An input's gradient needs them all."""
        multiplier, most = self.stencil.multiplier, max(_MOST_SHARED_WEIGHTS // self.stencil.taps, 1)
        if self.stencil.transposed:
            return multiplier
        return max(count for count in range(1, most + 1) if multiplier % count == 0)

    @property
    def outputs(self) -> int:
        return self.channels * self.fan

    @property
    def chunks(self) -> int:
        return self.stencil.problem.out_channels // self.outputs

    @property
    def tile(self) -> int:
        """The result's columns in a thread."""
        return self.columns * self.stencil.across.spread

    @property
    def tiles(self) -> int:
        return ceil_div(self.stencil.across.result, self.tile)

    @cached_property
    def source(self) -> Patch:
        across, channels = self.stencil.across, self.outputs if self.stencil.transposed else self.channels
        return self._patch(0, channels, across.window(self.tile), self.columns * across.stride)

    @cached_property
    def result(self) -> Patch:
        return self._patch(1, self.channels if self.stencil.transposed else self.outputs, range(self.tile), self.tile)

    def _patch(self, side: int, channels: int, window: range, advance: int) -> Patch:
        problem = self.stencil.problem
        return Patch(problem.tensors[self.stencil.names[side]], problem.channels_last, channels, window, advance)

    @cached_property
    def route(self) -> range:
        """The steps that finish a result or, for the weight's gradient, that join a row of each tensor."""
        down = self.stencil.down
        if self.stencil.problem.direction != "weight":
            return range(ceil_div(down.result, down.spread))
        first = max(-down.lag, -ceil_div(down.lead, down.stride))
        return range(first, max(min(down.result, ceil_div(down.source - down.lead, down.stride)), first + 1))

    @property
    def turns(self) -> int:
        return ceil_div(len(self.route), ceil_div(len(self.route), self.rows) * self.steps)

    @property
    def strips(self) -> int:
        return ceil_div(len(self.route), self.turns * self.steps)

    @property
    def places(self) -> int:
        """The threads that have the same channels."""
        return self.stencil.problem.batch * self.strips * self.tiles

    @property
    def products(self) -> int:
        """In one step."""
        return self.outputs * self.stencil.taps * self.columns

    @property
    def registers(self) -> int:
        """An estimate, without addresses."""
        down = self.stencil.down
        loaded = down.stride * self.source.registers
        loaded += self.result.registers if self.stencil.problem.direction == "weight" else 0
        held = self.outputs * self.stencil.taps + down.open_results * self.tile * self.result.channels
        return held + loaded * self.steps * (2 if self.prefetch else 1)


@dataclass(frozen=True)
class Teams:
    """How blocks share sums: a block has `group` of the `chunks`, and `depth` threads that add to each."""

    chunks: int
    group: int
    depth: int

    @classmethod
    def of(cls, chunks: int, threads: int, adjacent: bool) -> Teams:
        """Chunks that are adjacent in memory go to adjacent threads."""
        group = ceil_div(chunks, ceil_div(chunks, WARP)) if adjacent else 1
        return cls(chunks, group, threads // group)

    @property
    def groups(self) -> int:
        return ceil_div(self.chunks, self.group)

    @property
    def threads(self) -> int:
        return self.group * self.depth
