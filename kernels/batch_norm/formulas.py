"""Batch norm's arithmetic for one channel, as expressions. The templates decide how the data moves.

A channel goes through three steps: the `terms` of its elements are summed, the sums give `coefficients`, and those are
applied to each element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

from ..pieces.program import Buffers, opaque, widened_if
from .problem import Problem

Values = Sequence[Any]
COUNT, PIVOT, SUM, SQUARES = range(4)


class Formulas:
    coefficient_count: int
    parameter_defaults: dict[str, float]

    def __init__(self, problem: Problem, buffers: Buffers, read: Callable[[str, Any], Any] | None = None) -> None:
        self.problem, self.buffers = problem, buffers
        self._read = read or (lambda name, channel: T.cast(buffers[name][channel], "float32"))

    def parameters(self, channel: Any) -> list[Any]:
        """What a channel needs from the per-channel tensors."""
        return [
            self._read(name, channel) if name in self.problem.workload.present else T.float32(default)
            for name, default in self.parameter_defaults.items()
        ]

    def _average(self, total: Any) -> Any:
        if self.problem.generic:
            return total / T.cast(self.problem.length, total.dtype)
        if total.dtype == "float32":
            return total * (1 / self.problem.length)
        # The C target prints a float constant with 7 digits, so the count is converted at run time.
        return total / T.cast(opaque(T.int64(self.problem.length)), "float64")

    def terms(self, parameters: Values, operands: Values) -> Values:
        """The operands of one element, as they go into the sums."""
        return operands

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        raise NotImplementedError

    def records(self, sums: Values, parameters: Values) -> dict[str, Any]:
        """What to store in per-channel tensors."""
        raise NotImplementedError

    def apply(self, coefficients: Values, operands: Values) -> Values:
        """An element of each result. The late operands come last."""
        raise NotImplementedError


def widened(problem: Problem, index: Any) -> Any:
    """An index that cannot overflow."""
    if problem.generic:
        return T.cast(index, "int64")
    return widened_if(problem.index_dtype != "int32", index)


def _single(value: Any) -> Any:
    return T.cast(value, "float32")


class Forward(Formulas):
    """The sums are a count, a pivot, and the sums of `x - pivot` and of its square.

    A pivot near the mean keeps the variance from cancelling, and the first sum holds what the pivot is off by.
    """

    coefficient_count = 3
    parameter_defaults = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}  # noqa: RUF012

    def _moments(self, sums: Values) -> tuple[Any, Any, Any]:
        """The mean less the pivot, the variance, and the reciprocal standard deviation."""
        offset = self._average(sums[SUM])
        variance = _single(self._average(sums[SQUARES]) - offset * offset)
        variance = T.Select(variance < 0, T.float32(0), variance)  # max would swallow a NaN
        return offset, variance, T.rsqrt(variance + self.buffers["eps"])

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        weight, bias, running_mean, running_var = parameters
        if not self.problem.training:
            return running_mean, weight * T.rsqrt(running_var + self.buffers["eps"]), bias
        offset, _, rstd = self._moments(sums)
        centre = opaque(_single(sums[PIVOT] + offset))
        return centre, weight * rstd, bias - _single((sums[PIVOT] - centre) + offset) * (weight * rstd)

    def records(self, sums: Values, parameters: Values) -> dict[str, Any]:
        if not self.problem.training:
            return {}
        offset, variance, rstd = self._moments(sums)
        mean, momentum, length = _single(sums[PIVOT] + offset), self.buffers["momentum"], self.problem.length
        unbias = _single(length) / _single(length - 1) if self.problem.generic else length / (length - 1)
        records = {
            "mean": mean,
            "rstd": rstd,
            "running_mean": (1 - momentum) * parameters[2] + momentum * mean,
            "running_var": (1 - momentum) * parameters[3] + momentum * (variance * unbias),
        }
        return {name: value for name, value in records.items() if name in self.buffers}

    def apply(self, coefficients: Values, operands: Values) -> Values:
        centre, scale, shift = coefficients
        value = (operands[0] - centre) * scale + shift
        value = value + operands[1] if self.problem.residual else value
        return [T.Select(value < 0, T.float32(0), value) if self.problem.relu else value]


class Backward(Formulas):
    """The sums are those of the gradient, and of the gradient times `x - mean`."""

    coefficient_count = 4
    parameter_defaults = {"mean": 0.0, "weight": 1.0, "rstd": 1.0, "variance": 1.0}  # noqa: RUF012

    def _rstd(self, parameters: Values) -> Any:
        return parameters[2] if "rstd" in self.buffers else T.rsqrt(parameters[3] + self.buffers["eps"])

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        rstd = self._rstd(parameters)
        mean_gradient, covariance = (_single(self._average(total)) for total in sums)
        return parameters[0], parameters[1] * rstd, covariance * rstd * rstd, mean_gradient

    def records(self, sums: Values, parameters: Values) -> dict[str, Any]:
        return {"grad_weight": _single(sums[1]) * self._rstd(parameters), "grad_bias": _single(sums[0])}

    def apply(self, coefficients: Values, operands: Values) -> Values:
        mean, scale, slope, mean_gradient = coefficients[:4]
        x, gradient = operands[:2]
        if not self.problem.training:  # the statistics are constants
            return [gradient * scale]
        return [(gradient - mean_gradient - (x - mean) * slope) * scale]


class ReluBackward(Backward):
    """The gradient is zero where the ReLU was off. What is left of it is also the residual's."""

    coefficient_count = 5
    parameter_defaults = {**Backward.parameter_defaults, "bias": 0.0}  # noqa: RUF012

    def _gated(self, operands: Values, mean: Any, scale: Any, bias: Any) -> Values:
        # Loaded before the choice: g++ 12 miscompiles a conditional load in a short vectorised loop.
        x, gradient = operands[0], opaque(operands[1])
        out = operands[2] if self.problem.residual else (x - mean) * scale + bias
        return x, T.Select(out <= 0, T.float32(0), gradient)

    def terms(self, parameters: Values, operands: Values) -> Values:
        return self._gated(operands, parameters[0], parameters[1] * self._rstd(parameters), parameters[4])

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        return *super().coefficients(sums, parameters), parameters[4]

    def apply(self, coefficients: Values, operands: Values) -> Values:
        gated = self._gated(operands, coefficients[0], coefficients[1], coefficients[4])
        return [*super().apply(coefficients, gated), *[gated[1]] * self.problem.residual]


def formulas_for(problem: Problem) -> type[Formulas]:
    return Forward if not problem.backward else ReluBackward if problem.relu else Backward
