"""A channels-last convolution as a product whose tiles TMA gathers, and which convolutions can be one.

direction   rows               columns                depth
forward     output pixels      output channels        taps, input channels
input       input pixels       input channels         taps, output channels
weight      output channels    taps, input channels   output pixels

With a stride, an input pixel meets only every few taps. So the input's gradient is a product for each *phase*: for each
remainder of a pixel's position by the stride.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune import Device, TensorSpec, Workload

from ....pieces.hopper import defaults
from ....pieces.hopper.product import STEP_BYTES, Plain, Product, View, Window
from ....pieces.hopper.tiling import valid_for
from ....pieces.sizes import ceil_div
from ....pieces.types import Index
from ...problem import Problem, problem_of, supported
from . import halo_configs

_MOST_BORDER, _MOST_OFFSET, _MOST_STRIDE = 127, 255, 8  # that an im2col map can hold
_MOST_PIXELS = 2**31 - 2**16
_FEW_CHANNELS = 32  # fetching a pixel for each tap then costs more than its products
_LEAST_BYTES = 2**17  # some drivers make maps of smaller tensors with which TMA reads past their end


class Axis(NamedTuple):
    """How the taps slide along the width or the height of the source."""

    size: int  # of the source
    result_size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    is_reversed: bool  # as in the input's gradient

    @property
    def phases(self) -> int:
        return self.stride if self.is_reversed else 1

    @property
    def places(self) -> int:
        """Of the taps, in each phase."""
        return ceil_div(self.result_size, self.phases)

    @property
    def step(self) -> int:
        """From one place to the next, in the source."""
        return 1 if self.is_reversed else self.stride

    @property
    def lower(self) -> int:
        """The first pixel that is read."""
        if self.is_reversed:
            return ceil_div(self.padding - (self.taps - 1) * self.dilation, self.stride)
        return -self.padding

    @property
    def upper(self) -> int:
        return self.lower + (self.places - 1) * self.step - (self.size - 1)

    def tap(self, index: Index, phase: Index) -> Index:
        """Of those that a phase meets."""
        return (phase + self.padding) % self.phases + index * self.phases

    def taps_in(self, phase: Index) -> Index:
        return ceil_div(self.taps - self.tap(0, phase), self.phases)

    def offset(self, tap: Index, phase: Index) -> Index:
        """Of the pixel that a tap reads, from the first one at its place."""
        if self.is_reversed:
            return (phase + self.padding - self.lower * self.stride - tap * self.dilation) // self.stride
        return tap * self.dilation


@dataclass(frozen=True)
class Walk:
    """The order of the depth in the forward pass and the input's gradient, and the phases of the latter."""

    x: Axis
    y: Axis
    batch: int
    channels: int  # of the source
    pitches: tuple[int, int, int]  # of its pixels, rows and images
    step_depth: int

    @property
    def count(self) -> int:
        return self.x.phases * self.y.phases

    @property
    def pixels(self) -> int:
        return self.batch * self.y.places * self.x.places

    @property
    def chunks(self) -> int:
        """The steps of a tap. TMA fills the last with zeros."""
        return ceil_div(self.channels, self.step_depth)

    def split(self, phase: Index) -> tuple[Index, Index]:
        return phase % self.x.phases, phase // self.x.phases

    def steps(self, phase: Index) -> Index:
        across, down = self.split(phase)
        return self.x.taps_in(across) * self.y.taps_in(down) * self.chunks

    def at_depth(self, depth: Index, phase: Index) -> tuple[Index, Index, Index]:
        """The channel, and the tap's column and row."""
        (across, down), padded = self.split(phase), self.chunks * self.step_depth
        index, width = depth // padded, self.x.taps_in(across)
        return depth % padded, self.x.tap(index % width, across), self.y.tap(index // width, down)

    def place(self, pixel: Index) -> tuple[Index, Index, Index]:
        """The column, the row and the image."""
        return pixel % self.x.places, pixel // self.x.places % self.y.places, pixel // (self.x.places * self.y.places)

    def result_row(self, row: Index, phase: Index) -> tuple[Index, list[tuple[Index, int]]]:
        (column, line, image), (across, down) = self.place(row), self.split(phase)
        column, line = column * self.x.phases + across, line * self.y.phases + down
        limits = [(image, self.batch), (line, self.y.result_size), (column, self.x.result_size)]
        return (image * self.y.result_size + line) * self.x.result_size + column, limits


@dataclass(frozen=True)
class Patches:
    """The source, with a run of channels for each place of one tap."""

    walk: Walk
    along_depth: bool

    @property
    def unit(self) -> int:
        """A box has only one tap."""
        return self.walk.channels

    @property
    def view(self) -> View:
        walk, x, y = self.walk, self.walk.x, self.walk.y
        window = Window((x.lower, y.lower), (x.upper, y.upper), (x.step, y.step))
        return View((walk.channels, x.size, y.size, walk.batch), walk.pitches, window)

    def corner(self, position: Index, depth: Index, phase: Index) -> tuple[Index, ...]:
        walk, x, y = self.walk, self.walk.x, self.walk.y
        if self.along_depth:
            (column, line, image), (channel, across, down) = walk.place(position), walk.at_depth(depth, phase)
        else:
            (column, line, image), tap = walk.place(depth), position // walk.channels
            channel, across, down = position % walk.channels, tap % x.taps, tap // x.taps % y.taps
        offsets = x.offset(across, walk.split(phase)[0]), y.offset(down, walk.split(phase)[1])
        return channel, column * x.step + x.lower, line * y.step + y.lower, image, *offsets


@dataclass(frozen=True)
class Filters:
    """The weight, with the taps between its two kinds of channels."""

    walk: Walk
    columns: int
    along_depth: bool
    unit: int = 0

    @property
    def view(self) -> View:
        taps = self.walk.x.taps * self.walk.y.taps
        inner, outer = (self.walk.channels, self.columns)[:: 1 if self.along_depth else -1]
        return View((inner, outer, taps), (taps * inner, inner))

    def corner(self, position: Index, depth: Index, phase: Index) -> tuple[Index, ...]:
        channel, across, down = self.walk.at_depth(depth, phase)
        tap = down * self.walk.x.taps + across
        return (channel, position, tap) if self.along_depth else (position, channel, tap)


def _walk_of(problem: Problem, joins_taps: bool = False) -> Walk:
    (batch, channels, *size), result_size = problem.source.shape, problem.result.shape[2:]
    options = problem.kernel, problem.stride, problem.padding, problem.dilation, [problem.direction == "input"] * 2
    y, x = map(Axis, size, result_size, *options)
    pitches = channels, channels * x.size, channels * x.size * y.size
    if joins_taps:
        x, channels = x._replace(size=x.places, taps=1), channels * x.taps
    return Walk(x, y, batch, channels, pitches, STEP_BYTES // problem.source.itemsize)


def _is_pointwise(problem: Problem) -> bool:
    """Then the source is a plain matrix."""
    return problem.kernel == problem.stride == (1, 1) and problem.in_size == problem.out_size


def product_of(problem: Problem, joins_taps: bool = False) -> Product:
    """The direction's product, as the table above has it.

    With no padding, stride or dilation, the pixels under a row of taps are neighbours in memory. `joins_taps` reads
    them as one pixel, which overlaps the next, so that a few channels still fill a step.
    """
    walk, channels = _walk_of(problem, joins_taps), problem.result.shape[1]
    taps, is_summed = walk.x.taps * walk.y.taps, problem.direction == "weight"
    sizes = (walk.channels, walk.pixels) if is_summed else (walk.pixels, walk.channels)
    source = Plain(*sizes, walk.channels, not is_summed) if _is_pointwise(problem) else Patches(walk, not is_summed)
    if is_summed:
        gradient = Plain(channels, walk.pixels, channels, along_depth=False)
        return Product(channels, taps * walk.channels, walk.pixels, problem.dtype, gradient, source)
    filters = Filters(walk, channels, along_depth=problem.direction == "forward" or problem.dtype == "float32")
    depth, phases = taps * walk.chunks * walk.step_depth, walk if walk.count > 1 else None
    return Product(walk.pixels, channels, depth, problem.dtype, source, filters, phases=phases)


def weight_of(problem: Problem) -> TensorSpec:
    """wgmma transposes only 16-bit operands, so for the input's gradient a float32 weight is copied."""
    (outs, _, _, width), taps = problem.weight.shape, math.prod(problem.kernel)
    if problem.direction == "input" and problem.dtype == "float32":
        return TensorSpec(problem.weight.shape, problem.dtype, (1, taps * outs, width * outs, outs))
    return problem.weight.channels_last()


def tensors_of(problem: Problem) -> dict[str, TensorSpec]:
    return problem.tensors | {"grad_weight" if problem.direction == "weight" else "weight": weight_of(problem)}


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    return tensors_of(problem_of(workload))


def covers(workload: Workload, device: Device) -> bool:
    return device.arch == "sm_90a" and supported(workload) and can_gather(problem_of(workload))


def can_gather(problem: Problem) -> bool:
    walk, itemsize = _walk_of(problem), problem.source.itemsize
    return (
        problem.channels_last
        and problem.groups == 1
        and (itemsize == 2 or problem.tf32)
        and math.gcd(problem.in_channels, problem.out_channels) * itemsize % 16 == 0
        and walk.pixels * walk.count <= _MOST_PIXELS
        and (_is_pointwise(problem) or (problem.source.nbytes >= _LEAST_BYTES and _fits(walk.x) and _fits(walk.y)))
    )


def _fits(axis: Axis) -> bool:
    return (
        max(abs(axis.lower), abs(axis.upper)) <= _MOST_BORDER
        and axis.taps * axis.dilation <= _MOST_OFFSET
        and axis.stride <= _MOST_STRIDE
        and 1 in (axis.phases, axis.dilation)
    )


valid = valid_for(lambda workload: product_of(problem_of(workload)))


def default(workload: Workload, device: Device) -> dict[str, Any] | None:
    problem = problem_of(workload)
    if min(problem.in_channels, problem.out_channels) <= _FEW_CHANNELS and halo_configs.covers(workload):
        of_halo = halo_configs.sums_default if problem.direction == "weight" else halo_configs.halo_default
        if of_halo(workload, device):
            return None
    return defaults.best(product_of(problem), device)


def guesses(workload: Workload, device: Device) -> list[dict[str, Any]]:
    return defaults.guesses(defaults.candidates(product_of(problem_of(workload)), device, may_swap=False))
