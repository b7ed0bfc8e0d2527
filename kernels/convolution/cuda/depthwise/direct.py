"""The `depthwise_direct` strategy: a thread loops over the terms of one sum.

It reuses nothing but through the caches. But nothing has to fit in registers, so it serves what the window cannot.
"""

import math

import tilelang.language as T

from autotune import Device, Workload

from ....pieces.buffers import alias, opaque, widened_if, zeros
from ....pieces.signatures import ABSENT, tensor
from ....pieces.sizes import ceil_div
from ....pieces.types import Expr, PrimFunc
from .configs import Teams
from .rows import Images, all_of, coordinates
from .stencil import Axis, Stencil, digits
from .totals import add_up, merge

_THREADS = 256
_FEWEST_TERMS, _MOST_TERMS = 16, 4096  # in one thread's sum; a longer one would lose precision


def direct(workload: Workload) -> PrimFunc:
    """The forward pass or the input's gradient, with a thread for each element of the result."""
    stencil = Stencil.of(workload)
    problem, down, across = stencil.problem, stencil.down, stencil.across
    count = problem.result.numel
    members = stencil.multiplier if stencil.transposed else 1  # the output channels that add to one result

    @T.prim_func
    def main(
        source: tensor(problem.source),  # input (N, C, H, W), or grad_out for the input's gradient
        weight: tensor(problem.weight),  # (K, 1, R, S)
        bias: tensor(problem.bias),  # (K,)
        result: tensor(problem.result),  # out (N, K, P, Q), or grad_input
    ) -> None:
        sources, results = Images(stencil, source, problem.source), Images(stencil, result, problem.result)
        filters = alias(weight, (problem.out_channels, stencil.taps), problem.dtype)

        with T.Kernel(ceil_div(count, _THREADS), threads=_THREADS) as block:
            index = widened_if(stencil.is_large, block) * _THREADS + T.get_thread_binding()
            if index < count:
                image, channel, row, column = results.locate(index)
                total = zeros(1, "float32")
                if bias is not ABSENT:
                    total[0] = T.cast(bias[channel], "float32")
                for member in T.serial(members):
                    output = channel * members + member
                    plane = output if stencil.transposed else opaque(channel // stencil.multiplier)
                    for tap_y in T.serial(down.taps):
                        y = down.position(row, tap_y)
                        if _exists(down, y):
                            for tap_x in T.serial(across.taps):
                                x = across.position(column, tap_x)
                                if _exists(across, x):
                                    w = T.cast(filters[output, stencil.tap(tap_y, tap_x)], "float32")
                                    total[0] += w * sources.read(image, plane, y // down.spread, x // across.spread)
                results.flat[index] = T.cast(total[0], problem.dtype)

    return main


def weight_gradient(workload: Workload, device: Device) -> PrimFunc:
    """A thread sums some of the pixels for one weight. `splits` blocks share each weight."""
    stencil = Stencil.of(workload)
    problem, down, across = stencil.problem, stencil.down, stencil.across
    count, pixels = problem.weight.numel, problem.batch * math.prod(problem.out_size)
    teams = Teams.of(count, _THREADS, problem.channels_last)
    terms = pixels * count // (4 * device.units * device.threads_per_unit)  # of a thread, to fill the card four times
    splits = ceil_div(pixels, teams.depth * min(max(terms, _FEWEST_TERMS), _MOST_TERMS))
    sharing = splits * teams.depth  # the threads that have the same weight
    is_large = stencil.is_large or splits * count >= 2**30

    @T.prim_func
    def main(
        grad_out: tensor(problem.out),  # (N, K, P, Q)
        input: tensor(problem.input),  # (N, C, H, W)
        grad_weight: tensor(problem.weight),  # (K, 1, R, S)
        partials: T.Tensor((splits, count), "float32") if splits > 1 else ABSENT,
    ) -> None:
        inputs, gradients = Images(stencil, input, problem.input), Images(stencil, grad_out, problem.out)
        totals = alias(grad_weight, (1, count), problem.dtype)

        with T.Kernel(teams.groups * splits, threads=teams.threads) as block:
            thread, index = T.get_thread_binding(), widened_if(is_large, block)
            first, split = index % teams.groups * teams.group, index // teams.groups
            sums = zeros(1, "float32")
            if first + thread % teams.group < count:
                entry, place = first + thread % teams.group, split * teams.depth + thread // teams.group
                tap_x, tap_y, output = coordinates(stencil.is_large, digits(entry, across.taps, down.taps))
                channel = opaque(output // stencil.multiplier)
                for turn in T.serial(ceil_div(pixels, sharing)):
                    pixel = widened_if(stencil.is_large, turn) * sharing + place
                    column, row, image = coordinates(stencil.is_large, digits(pixel, across.result, down.result))
                    y, x = down.position(row, tap_y), across.position(column, tap_x)
                    if all_of(pixel < pixels, _exists(down, y), _exists(across, x)):
                        sums[0] += inputs.read(image, channel, y, x) * gradients.read(image, output, row, column)
            add_up(teams, sums, partials if splits > 1 else totals, split, first)

        if splits > 1:
            merge(partials, totals, is_large)

    return main


def _exists(axis: Axis, position: Expr) -> Expr:
    """Whether the source has an element there, and not padding or a gap that a stride left."""
    return all_of(position >= 0, position < axis.source * axis.spread, position % axis.spread == 0)
