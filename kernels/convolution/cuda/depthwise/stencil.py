"""Index direction of a depthwise convolution as one stencil from a source to a result. No TileLang here.

The input's gradient is a convolution too: of the output's gradient, spread out by the stride, with the kernel flipped.
The weight's gradient has the forward stencil, and reads its result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from autotune import Workload

from ....pieces.types import Index
from ...problem import Problem, problem_of

WIDEST_ACCESS = 16  # bytes


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a stencil. `source` and `result` are their sizes."""

    source: int
    result: int
    taps: int
    stride: int
    spread: int  # the distance between the positions of the source's elements
    dilation: int
    padding: int  # may be negative

    def position(self, result: Index, tap: Index) -> Index:
        return result * self.stride + tap * self.dilation - self.padding

    def window(self, results: int) -> range:
        """The source's elements under the first `results` results."""
        first = -(self.padding // self.spread)
        return range(first, self.position(results - 1, self.taps - 1) // self.spread + 1)

    # A step along the axis takes `stride` elements of the source, and finishes `spread` results.

    @property
    def lead(self) -> int:
        """The first of the source's elements that step 0 takes."""
        return self.window(self.spread).stop - self.stride

    @property
    def links(self) -> tuple[tuple[int, int, int], ...]:
        """Which of a step's elements reaches which result, counted from the step's first, through which tap."""
        gaps = (
            (taken, tap, (self.lead + taken) * self.spread - self.position(0, tap))
            for taken in range(self.stride)
            for tap in range(self.taps)
        )
        return tuple((taken, tap, gap // self.stride) for taken, tap, gap in gaps if gap % self.stride == 0)

    @property
    def open_results(self) -> int:
        return max(self.spread, *(result + 1 for _, _, result in self.links))

    @property
    def lag(self) -> int:
        """How many earlier steps add to the results that a step finishes."""
        return (self.open_results - 1) // self.spread


@dataclass(frozen=True)
class Stencil:
    problem: Problem
    down: Axis
    across: Axis

    @classmethod
    def of(cls, workload: Workload) -> Stencil:
        problem = problem_of(workload)

        def axis(index: int) -> Axis:
            inputs, outputs, taps = problem.in_size[index], problem.out_size[index], problem.kernel[index]
            stride, dilation, padding = problem.stride[index], problem.dilation[index], problem.padding[index]
            if problem.direction == "input":
                return Axis(outputs, inputs, taps, 1, stride, dilation, (taps - 1) * dilation - padding)
            return Axis(inputs, outputs, taps, stride, 1, dilation, padding)

        return cls(problem, axis(0), axis(1))

    @property
    def transposed(self) -> bool:
        return self.problem.direction == "input"

    @property
    def multiplier(self) -> int:
        return self.problem.out_channels // self.problem.in_channels

    @property
    def taps(self) -> int:
        return math.prod(self.problem.kernel)

    def tap(self, row: Index, column: Index) -> Index:
        """Its place among a channel's weights, which is the same in both layouts."""
        place = row * self.across.taps + column
        return self.taps - 1 - place if self.transposed else place

    @property
    def is_large(self) -> bool:
        """Whether indices need 64 bits. The margin is for those that lie past an edge, and are not used."""
        return max(spec.numel for spec in self.problem.tensors.values()) >= 2**30


def digits(number: Index, *radices: int) -> list[Index]:
    """The least significant first, and then what is left."""
    places = [math.prod(radices[:count]) for count in range(len(radices) + 1)]
    return [*(number // place % radix for place, radix in zip(places, radices, strict=False)), number // places[-1]]
