"""Batch norm's arithmetic, for every strategy on both devices. The strategies decide only how the data moves.

Forward and backward, a channel goes through the same steps:

    parameters      its entries in the per-channel tensors, such as its weight and bias
    terms           what each of its elements adds to its sums (the first pass)
    coefficients    the few numbers that follow from the sums and the parameters
    apply           an element's results, from the coefficients (the second pass)
    records         what goes into the per-channel outputs
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.buffers import opaque
from ..pieces.halves import widen
from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Expr, Index
from .curves import CURVES
from .problem import AFFINE_FIELDS, Problem

Values: TypeAlias = Sequence[Expr]
COUNT, PIVOT, SUM, SQUARES = range(4)
_EXTRA_BITS = 29  # of a float64's fraction, over a float32's


class Record(NamedTuple):
    """Do not unpack it in a macro: TileLang would rename the tensor, and parameters are found by name."""

    tensor: Buffer
    value: Expr


@dataclass(eq=False)
class Forward:
    """out = (x - mean) * rstd * weight + bias

    The sums are a count, a pivot, and the sums of `x - pivot` and of its square. A pivot near the mean keeps the
    variance from cancelling, and the first sum holds what the pivot is off by.
    """

    problem: Problem
    running_mean: Buffer
    running_var: Buffer
    weight: Buffer
    bias: Buffer
    mean: Buffer
    rstd: Buffer
    affine: Buffer
    momentum: Expr
    eps: Expr

    def parameters(self, channel: Index) -> Values:
        defaults = (self.weight, 1.0), (self.bias, 0.0), (self.running_mean, 0.0), (self.running_var, 1.0)
        return [_read(self.problem, tensor, channel, default) for tensor, default in defaults]

    def terms(self, parameters: Values, operands: Values) -> Values:
        return operands

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        weight, bias, running_mean, running_var = parameters
        if not self.problem.training:
            return running_mean, weight * T.rsqrt(running_var + self.eps), bias
        offset, _, rstd = self._moments(sums)
        # Rounding the mean to float32 leaves a remainder, which goes into the shift.
        centre = opaque(_rounded(sums[PIVOT] + offset))
        return _single(centre), weight * rstd, bias - _single((sums[PIVOT] - centre) + offset) * (weight * rstd)

    def apply(self, coefficients: Values, operands: Values) -> Values:
        """The operands are the input, and the residual if there is one."""
        centre, scale, shift = coefficients
        value = (operands[0] - centre) * scale + shift
        value = value + operands[1] if self.problem.residual else value
        if self.problem.recomputes:
            return [CURVES[self.problem.activation].value(opaque(value))]
        return [T.Select(value < 0, T.float32(0), value) if self.problem.activation else value]

    def records(self, sums: Values, parameters: Values) -> list[Record]:
        if not self.problem.training:
            return []
        _, _, running_mean, running_var = parameters
        offset, variance, rstd = self._moments(sums)
        mean, momentum, length = _single(sums[PIVOT] + offset), self.momentum, self.problem.length
        unbias = _single(length) / _single(length - 1) if self.problem.generic else length / (length - 1)
        records = [
            Record(self.mean, mean),
            Record(self.rstd, rstd),
            Record(self.running_mean, (1 - momentum) * running_mean + momentum * mean),
            Record(self.running_var, (1 - momentum) * running_var + momentum * (variance * unbias)),
        ]
        return [record for record in records if record.tensor is not ABSENT]

    @inline
    def record_affine(self, channel: Index, sums: Values, parameters: Values) -> None:
        """In one loop: a CPU grid with several stores to a tensor would stay on one thread."""
        values = self.coefficients(sums, parameters)
        for field in T.serial(AFFINE_FIELDS):
            value = T.Select(field == 0, values[0], T.Select(field == 1, values[1], parameters[1]))
            self.affine[channel * AFFINE_FIELDS + field] = value

    def _moments(self, sums: Values) -> tuple[Expr, Expr, Expr]:
        """The mean less the pivot, the variance, and the reciprocal standard deviation."""
        offset = _average(self.problem, sums[SUM])
        variance = _single(_average(self.problem, sums[SQUARES]) - offset * offset)
        variance = T.Select(variance < 0, T.float32(0), variance)  # max would swallow a NaN
        return offset, variance, T.rsqrt(variance + self.eps)


@dataclass(eq=False)
class Backward:
    """grad_input = (g - average(g) - (x - mean) * rstd**2 * average(g * (x - mean))) * rstd * weight

    `g` is `grad_out` times the activation's slope. The sums are those of `g` and of `g * (x - mean)`. The operands are
    `x`, `grad_out` and, with a residual, a ReLU's `out` or else that residual. With an activation the bias is a last
    parameter and coefficient.
    """

    problem: Problem
    weight: Buffer
    bias: Buffer
    mean: Buffer
    rstd: Buffer
    variance: Buffer
    grad_weight: Buffer
    grad_bias: Buffer
    eps: Expr

    def parameters(self, channel: Index) -> Values:
        defaults = [(self.mean, 0.0), (self.weight, 1.0), (self.rstd, 1.0), (self.variance, 1.0)]
        defaults += [(self.bias, 0.0)] if self.problem.activation else []
        return [_read(self.problem, tensor, channel, default) for tensor, default in defaults]

    def terms(self, parameters: Values, operands: Values) -> Values:
        return operands[0], self.gradient(operands, *self.constants(parameters))

    def constants(self, parameters: Values) -> Values:
        """What `gradient` needs of a channel."""
        mean, weight, _, _, *bias = parameters
        return mean, weight * self._rstd(parameters), *bias

    def coefficients(self, sums: Values, parameters: Values) -> Values:
        mean, weight, _, _, *bias = parameters
        rstd = self._rstd(parameters)
        mean_gradient, covariance = (_single(_average(self.problem, total)) for total in sums)
        return mean, weight * rstd, covariance * rstd * rstd, mean_gradient, *bias

    def apply(self, coefficients: Values, operands: Values) -> Values:
        mean, scale, slope, mean_gradient, *bias = coefficients
        x, gradient = operands[0], self.gradient(operands, mean, scale, *bias)
        # In evaluation mode the statistics are constants.
        grad_input = (gradient - mean_gradient - (x - mean) * slope if self.problem.training else gradient) * scale
        return [grad_input, gradient] if self.problem.residual else [grad_input]

    def records(self, sums: Values, parameters: Values) -> list[Record]:
        grad_weight = _single(sums[1]) * self._rstd(parameters)
        return [Record(self.grad_weight, grad_weight), Record(self.grad_bias, _single(sums[0]))]

    def _rstd(self, parameters: Values) -> Expr:
        _, _, rstd, variance, *_ = parameters
        return T.rsqrt(variance + self.eps) if self.rstd is ABSENT else rstd

    def gradient(self, operands: Values, mean: Expr, scale: Expr, bias: Expr | None = None) -> Expr:
        if not self.problem.activation:
            return operands[1]
        # Loaded before the choice: g++ 12 miscompiles a conditional load in a short vectorised loop.
        gradient = opaque(operands[1])
        if self.problem.recomputes:
            before = (operands[0] - mean) * scale + bias
            before = opaque(before + operands[2] if self.problem.residual else before)
            return opaque(CURVES[self.problem.activation].gradient(before, gradient))
        # Without a residual, computing the output again is cheaper than reading it.
        out = operands[2] if self.problem.residual else (operands[0] - mean) * scale + bias
        return T.Select(out <= 0, T.float32(0), gradient)


Formulas: TypeAlias = Forward | Backward


def _read(problem: Problem, tensor: Buffer, channel: Index, default: float) -> Expr:
    if tensor is ABSENT:
        return T.float32(default)
    if tensor.dtype == "uint16":  # how a CPU kernel holds 16-bit floats, whose dtype can only be the input's
        return widen(tensor[channel], problem.x.dtype)
    return _single(tensor[channel])


def _average(problem: Problem, total: Expr) -> Expr:
    if problem.generic:
        return total / T.cast(problem.length, total.dtype)
    if total.dtype == "float32":
        return total * (1 / problem.length)
    # The C target prints a float constant with 7 digits, so the count is converted at run time.
    return total / T.cast(opaque(T.int64(problem.length)), "float64")


def _rounded(value: Expr) -> Expr:
    """To float32's precision, in its own dtype. In a vector of two, g++ 12 drops a cast to float32 and back."""
    if value.dtype == "float32":
        return value
    bits = T.reinterpret(opaque(value), "int64") + T.int64(1 << _EXTRA_BITS - 1)
    return T.reinterpret(opaque(bits >> _EXTRA_BITS << _EXTRA_BITS), "float64")


def _single(value: Expr) -> Expr:
    return T.cast(value, "float32")
