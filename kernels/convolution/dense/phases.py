"""Which taps reach which positions of a strided input gradient. No TileLang here."""

import math
from typing import Any

from ...sizes import ceil_div
from ..problem import Problem


class Phases:
    """Along one dimension, positions that are equal modulo the stride meet the same taps: every `tap_step`th."""

    def __init__(self, problem: Problem, dimension: int) -> None:
        self.axis = "yx"[dimension]
        self.size, self.kernel = problem.in_size[dimension], problem.kernel[dimension]
        self.stride, self.padding = problem.stride[dimension], problem.padding[dimension]
        self.dilation = problem.dilation[dimension]
        self.common = math.gcd(self.stride, self.dilation)
        self.tap_step = self.stride // self.common
        self.count = min(self.stride, self.size)

    def _first_tap(self, phase: Any) -> Any:
        inverse = pow(self.dilation // self.common, -1, self.tap_step)
        return (phase + self.padding) // self.common % self.tap_step * inverse % self.tap_step

    def coordinates(self, phase: Any) -> dict[str, Any]:
        """The shift is where the phase's first position and tap read the output, less `padding // stride`."""
        first = self._first_tap(phase)
        shift = (phase + self.padding % self.stride) // self.stride - first * self.dilation // self.stride
        return {f"phase_{self.axis}": phase, f"first_{self.axis}": first, f"shift_{self.axis}": shift}

    def limits(self, phase: Any) -> dict[str, Any]:
        """How many positions and taps it has."""
        is_met = 1 - ceil_div((phase + self.padding) % self.common, self.common)
        taps = _count(self._first_tap(phase), self.kernel, self.tap_step) * is_met
        return {self.axis: _count(phase, self.size, self.stride), f"tap_{self.axis}": taps}


def _count(start: Any, stop: int, step: int) -> Any:
    """The length of that range, if `start < step`. TileLang miscompiles `(stop - start) // step`."""
    return ceil_div(stop, step) - (start + -stop % step) // step
