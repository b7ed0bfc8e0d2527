"""The `depthwise_direct` strategy: a thread loops over the terms of one sum, so nothing has to fit in registers."""

import math
from typing import Any

import tilelang.language as T

from ...pieces.program import Buffers, alias, opaque, program, widened_if, zeros
from ...sizes import ceil_div
from .geometry import Teams
from .rows import all_of, coordinates
from .stencil import Axis, Stencil, digits
from .totals import summing_program

_THREADS = 256
_FEWEST_TERMS, _MOST_TERMS = 16, 4096  # in one thread's sum; a longer one would lose precision


class Images:
    """The source or the result, in either layout."""

    def __init__(self, stencil: Stencil, buffers: Buffers, side: int) -> None:
        spec = stencil.problem.tensors[stencil.names[side]]
        self.flat = alias(buffers[stencil.names[side]], (spec.numel,), spec.dtype)
        self.channels_last, self.is_large = stencil.problem.channels_last, stencil.is_large
        _, self.channels, self.height, self.breadth = spec.shape

    def locate(self, index: Any) -> list[Any]:
        if self.channels_last:
            channel, column, row, image = digits(index, self.channels, self.breadth, self.height)
        else:
            column, row, channel, image = digits(index, self.breadth, self.height, self.channels)
        return coordinates(self.is_large, [image, channel, row, column])

    def read(self, image: Any, channel: Any, row: Any, column: Any) -> Any:
        if self.channels_last:
            index = ((image * self.height + row) * self.breadth + column) * self.channels + channel
        else:
            index = ((image * self.channels + channel) * self.height + row) * self.breadth + column
        return T.cast(self.flat[index], "float32")


def _exists(axis: Axis, position: Any) -> Any:
    return all_of(position >= 0, position < axis.source * axis.spread, position % axis.spread == 0)


@T.macro
def _convolve(stencil: Stencil, buffers: Buffers) -> None:
    problem, down, across = stencil.problem, stencil.down, stencil.across
    count = problem.tensors[stencil.names[1]].numel
    sources, results = Images(stencil, buffers, 0), Images(stencil, buffers, 1)
    weights = alias(buffers["weight"], (problem.out_channels, stencil.taps), problem.dtype)
    members = stencil.multiplier if stencil.transposed else 1
    with T.Kernel(ceil_div(count, _THREADS), threads=_THREADS) as block:
        index = widened_if(stencil.is_large, block) * _THREADS + T.get_thread_binding()
        if index < count:
            image, channel, row, column = results.locate(index)
            total = zeros(1, "float32")
            if problem.bias:
                total[0] = T.cast(buffers["bias"][channel], "float32")
            for member in T.serial(members):
                output = channel * members + member
                source = output if stencil.transposed else opaque(channel // stencil.multiplier)
                for tap_row in T.serial(down.taps):
                    y = down.position(row, tap_row)
                    if _exists(down, y):
                        for tap_column in T.serial(across.taps):
                            x = across.position(column, tap_column)
                            if _exists(across, x):
                                weight = T.cast(weights[output, stencil.tap(tap_row, tap_column)], "float32")
                                total[0] += weight * sources.read(image, source, y // down.spread, x // across.spread)
            results.flat[index] = T.cast(total[0], problem.dtype)


def _pixels(stencil: Stencil) -> int:
    return stencil.problem.batch * math.prod(stencil.problem.out_size)


@T.macro
def _correlate(stencil: Stencil, team: int, buffers: Buffers, entry: Any, first: Any, sums: Any) -> None:
    down, across = stencil.down, stencil.across
    inputs, gradients = Images(stencil, buffers, 0), Images(stencil, buffers, 1)
    tap_column, tap_row, output = coordinates(stencil.is_large, digits(entry, across.taps, down.taps))
    channel = opaque(output // stencil.multiplier)
    for turn in T.serial(ceil_div(_pixels(stencil), team)):
        pixel = widened_if(stencil.is_large, turn) * team + first
        column, row, image = coordinates(stencil.is_large, digits(pixel, across.result, down.result))
        y, x = down.position(row, tap_row), across.position(column, tap_column)
        if all_of(pixel < _pixels(stencil), _exists(down, y), _exists(across, x)):
            sums[0] += inputs.read(image, channel, y, x) * gradients.read(image, output, row, column)


def direct(workload: Any, device: Any) -> Any:
    stencil = Stencil.of(workload)
    problem = stencil.problem
    if problem.direction != "weight":
        return program(problem.tensors, (), lambda buffers: _convolve(stencil, buffers))
    teams = Teams.of(problem.out_channels * stencil.taps, _THREADS, problem.channels_last)
    terms = _pixels(stencil) * teams.chunks // (4 * device.units * device.threads_per_unit)
    splits = ceil_div(_pixels(stencil), teams.depth * min(max(terms, _FEWEST_TERMS), _MOST_TERMS))
    return summing_program(stencil, teams, splits, lambda *rest: _correlate(stencil, splits * teams.depth, *rest))
