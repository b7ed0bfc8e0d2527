"""How the depthwise kernels divide a convolution among threads, and which configs are valid. No TileLang here."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

from autotune import Device, TensorSpec, Workload

from ....pieces.sizes import WARP, ceil_div
from ...problem import problem_of, supported
from .stencil import WIDEST_ACCESS, Stencil

_KNOBS = ("threads", "channels", "columns", "rows", "steps", "prefetch")
_MOST_REGISTERS = 208  # of 255; addresses and converted elements take the rest
_MOST_PRODUCTS = 6000  # in unrolled code
_WIDEST_WINDOW = 64
_SHORTEST_STRIP = 4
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
        """A chunk is the channels of one thread."""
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
        problem, across = self.stencil.problem, self.stencil.across
        channels, advance = self.outputs if self.stencil.transposed else self.channels, self.columns * across.stride
        return Patch(problem.source, problem.channels_last, channels, across.window(self.tile), advance)

    @cached_property
    def result(self) -> Patch:
        problem, channels = self.stencil.problem, self.channels if self.stencil.transposed else self.outputs
        return Patch(problem.result, problem.channels_last, channels, range(self.tile), self.tile)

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


def covers(workload: Workload) -> bool:
    return supported(workload) and problem_of(workload).depthwise


def _fits(walk: Walk) -> bool:
    stencil, problem = walk.stencil, walk.stencil.problem
    if max(problem.stride) > _WIDEST_WINDOW or not 0 < len(walk.source.window) <= _WIDEST_WINDOW:
        return False
    adjacent = problem.channels_last and walk.fan == stencil.multiplier and problem.in_channels % walk.channels == 0
    if walk.channels > 1 and not adjacent:
        return False
    return walk.registers <= _MOST_REGISTERS and walk.products * (walk.steps + stencil.down.lag) <= _MOST_PRODUCTS


def _is_oversized(walk: Walk) -> bool:
    """Whether a smaller config does the same work."""
    if walk.columns > 1 and walk.tile >= 2 * walk.stencil.across.result:
        return True
    if walk.rows > _SHORTEST_STRIP and walk.rows >= 2 * len(walk.route):
        return True
    return walk.steps > min(walk.rows, len(walk.route)) or (walk.prefetch and walk.turns == 1)


def valid(workload: Workload, threads: int, channels: int, columns: int, rows: int, steps: int, prefetch: bool) -> bool:
    if not 0 < threads <= 256 or threads % WARP or min(channels, columns, rows, steps) < 1:
        return False
    walk = Walk(Stencil.of(workload), threads, channels, columns, rows, steps, prefetch)
    return _fits(walk) and not _is_oversized(walk)


def _favourite(stencil: Stencil) -> Walk:
    """What wins on large tensors on an H100.

    Short strips keep the card's accesses close together. Long ones pay where there are many weights to load or to sum.
    """
    problem = stencil.problem
    if stencil.taps > 16:
        return Walk(stencil, 128, channels=2, columns=4, rows=32, steps=2, prefetch=True)
    if problem.direction == "weight":
        return Walk(
            stencil, 128, channels=2, columns=4, rows=32 if problem.channels_last else 16, steps=4, prefetch=False
        )
    if stencil.transposed and (stencil.multiplier > 1 or stencil.down.spread > 1):
        return Walk(stencil, 128, channels=1, columns=4, rows=8, steps=8, prefetch=False)
    return Walk(stencil, 128, channels=2, columns=2 if problem.channels_last else 4, rows=8, steps=2, prefetch=True)


def _halvings(size: int) -> list[int]:
    return [size >> shift for shift in range(size.bit_length())]


def default(workload: Workload, device: Device) -> dict[str, int | bool] | None:
    """The favourite, made smaller until it fits in registers and gives each multiprocessor eight warps."""
    favourite = _favourite(Stencil.of(workload))
    for columns, channels in itertools.product(_halvings(favourite.columns), _halvings(favourite.channels)):
        for steps in _halvings(favourite.steps):
            walk = replace(favourite, channels=channels, columns=columns, steps=steps)
            while walk.rows > _SHORTEST_STRIP and (
                walk.rows >= 2 * len(walk.route) or walk.chunks * walk.places < device.units * 8 * WARP
            ):
                walk = replace(walk, rows=walk.rows // 2)
            walk = replace(walk, prefetch=walk.prefetch and walk.turns > 1)
            if _fits(walk) and not _is_oversized(walk):
                return {name: getattr(walk, name) for name in _KNOBS}
    return None
