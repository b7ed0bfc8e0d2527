"""The kernels of layer norm and RMS norm, with or without a residual. row.py has the language."""

# ruff: noqa: B023 - a loop over rows is traced once, and a pass uses its terms at once

import tilelang.language as T

from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Expr, PrimFunc
from .c_math import minus, rsqrt
from .problem import Problem
from .row import Row, Schedule, Term, times


def forward(problem: Problem, schedule: Schedule) -> PrimFunc:
    is_centred = "layer" in problem.op

    @T.prim_func
    def norm(
        input: schedule.matrix("input"),
        residual: schedule.matrix("residual"),
        weight: schedule.per_column("weight"),
        bias: schedule.per_column("bias"),
        out: schedule.matrix("out"),
        sum: schedule.matrix("sum"),
        mean: schedule.per_row("mean") if is_centred else ABSENT,
        rstd: schedule.per_row("rstd"),
        eps: T.float32,
    ) -> None:
        x = _summed(schedule, input, residual)
        for row in schedule.rows([input, residual], [weight, bias]):
            centre, variance = _moments(row, x, problem.width) if is_centred else _mean_square(row, x, problem.width)
            scale = rsqrt(variance + eps)
            row.record({mean: centre, rstd: scale})
            normalised = _normalised(x, centre, scale)
            row.write({out: _plus(_weighted(problem, _as_multiplied(schedule, normalised), weight), bias), sum: x})

    return norm


def backward(problem: Problem, schedule: Schedule) -> PrimFunc:
    is_centred = problem.has("mean")

    @T.prim_func
    def norm_backward(
        grad_out: schedule.matrix("grad_out"),
        input: schedule.matrix("input"),  # what was normalised: with a residual, the sum
        weight: schedule.per_column("weight"),
        mean: schedule.per_row("mean"),
        rstd: schedule.per_row("rstd"),
        grad_sum: schedule.matrix("grad_sum"),
        grad_input: schedule.matrix("grad_input"),
        grad_copy: schedule.matrix("grad_copy"),
        grad_weight: schedule.per_column("grad_weight"),
        grad_bias: schedule.per_column("grad_bias"),
        partials: schedule.partial_sums(),
    ) -> None:
        pulled = _weighted(problem, lambda at: at(grad_out), weight)  # the gradient of the normalised row
        matrices, column_sums = [grad_out, input, grad_sum], [grad_weight, grad_bias]
        for row in schedule.rows(matrices, [weight], [mean, rstd], column_sums, partials):
            scale = row.value_of(rstd)
            normalised = _normalised(lambda at: at(input), row.value_of(mean) if is_centred else None, scale)
            gradient = _plus(_gradient(row, pulled, normalised, scale, problem), grad_sum)
            factor = _as_multiplied(schedule, normalised)
            row.write(
                {grad_input: gradient, grad_copy: gradient},
                {grad_weight: lambda at: at(grad_out) * factor(at), grad_bias: lambda at: at(grad_out)},
            )

    return norm_backward


def _summed(schedule: Schedule, input: Buffer, residual: Buffer) -> Term:
    """A sum is normalised as it is stored, so the result is that of the two ops apart."""
    if residual is ABSENT:
        return lambda at: at(input)
    return lambda at: schedule.rounded(at(input) + at(residual), schedule.problem.specs["sum"].dtype)


def _moments(row: Row, x: Term, width: int) -> tuple[Expr, Expr]:
    """The second pass also corrects the mean. Otherwise its rounding would be all that is left of a constant row."""
    rough = T.bind(row.sums(x)[0] * (1 / width))
    deviations, squares = row.sums(lambda at: minus(x(at), rough), lambda at: _square(minus(x(at), rough)))
    correction = T.bind(deviations * (1 / width))
    variance = T.bind(squares * (1 / width) - correction * correction)
    return rough + correction, T.Select(variance < 0, T.float32(0), variance)


def _mean_square(row: Row, x: Term, width: int) -> tuple[None, Expr]:
    return None, row.sums(lambda at: _square(x(at)))[0] * (1 / width)


def _square(value: Expr) -> Expr:
    held = T.bind(value)
    return held * held


def _normalised(x: Term, centre: Expr | None, scale: Expr) -> Term:
    return lambda at: (x(at) if centre is None else minus(x(at), centre)) * scale


def _as_multiplied(schedule: Schedule, normalised: Term) -> Term:
    """What the weight multiplies."""
    specs = schedule.problem.specs
    if not schedule.problem.statics.get("round_first"):
        return normalised
    return lambda at: schedule.rounded(normalised(at), specs.get("sum", specs["input"]).dtype)


def _weighted(problem: Problem, term: Term, weight: Buffer) -> Term:
    if (offset := problem.statics.get("weight_offset")) and weight is not ABSENT:
        return lambda at: term(at) * (at(weight) + offset)
    return times(term, weight)


def _plus(term: Term, tensor: Buffer) -> Term:
    return term if tensor is ABSENT else lambda at: term(at) + at(tensor)


def _gradient(row: Row, pulled: Term, normalised: Term, scale: Expr, problem: Problem) -> Term:
    """`pulled` without its parts along the normalised row and, if the mean was taken, along a constant."""
    sums = row.sums(lambda at: pulled(at) * normalised(at), *[pulled] * problem.has("mean"))
    slope, *level = (T.bind(each * (1 / problem.width)) for each in sums)
    return lambda at: ((minus(pulled(at), *level) if level else pulled(at)) - normalised(at) * slope) * scale
