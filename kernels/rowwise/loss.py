"""The kernels of cross entropy. row.py has the language.

A row's loss is the sum over its classes of `share * -log p`. With a class as the target, that class has the share
`(1 - label_smoothing) * weight`, and smoothing gives every class `label_smoothing / width * weight`.
"""

# ruff: noqa: B023 - a loop over rows is traced once, and a pass uses its terms at once

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T

from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Expr, PrimFunc
from .c_math import exp, log, minus
from .problem import Problem
from .row import Element, Row, Schedule, Term, times


class Target(NamedTuple):
    counts: Expr  # unless it is ignored
    column: Expr  # always within the row
    weight: Expr


def forward(problem: Problem, schedule: Schedule) -> PrimFunc:
    smoothing, is_soft, has_total = problem.statics["label_smoothing"], problem.has_probabilities, problem.has_total

    @T.prim_func
    def cross_entropy(
        input: schedule.matrix("input"),
        target: schedule.matrix("target") if is_soft else schedule.per_row("target"),
        weight: schedule.per_column("weight"),
        out: schedule.single("out") if has_total else schedule.per_row("out"),
        peak: schedule.per_row("peak"),  # apart from `log_sum`, which would be lost beside a logit of 1e4
        log_sum: schedule.per_row("log_sum"),
        divisor: schedule.single("divisor") if problem.has("divisor") else ABSENT,
        losses: schedule.scratch_per_row() if has_total else ABSENT,
        weights: schedule.scratch_per_row() if problem.has("divisor") else ABSENT,
        partials: schedule.partial_totals(),
        bad_target: schedule.flag(),
    ) -> None:
        spread = _spread(problem, target, weight)
        if not is_soft:
            schedule.require(target, lambda value: _is_valid(problem, value), bad_target)
        for row in schedule.rows([input, target if is_soft else ABSENT], [weight]):
            if not is_soft:  # these loads then wait alongside the row's
                own = _target_of(problem, row, target, weight)
                logit = row.element_of(input, own.column)
            powers = row.exponentials(lambda at: at(input))
            logarithm = log(powers.total)
            row.record({peak: powers.peak, log_sum: logarithm})
            surprise = _surprise(powers.peak, logarithm)
            rest = row.sums(lambda at: spread(at) * surprise(at(input)))[0] if is_soft or smoothing else 0.0
            if is_soft:
                row.record({losses if has_total else out: rest, weights: T.float32(1)})
            else:
                loss = T.Select(own.counts, own.weight * (1 - smoothing) * surprise(logit) + rest, T.float32(0))
                row.record({losses if has_total else out: loss, weights: T.Select(own.counts, own.weight, 0.0)})

        if problem.has("divisor"):
            schedule.total([losses, weights], partials, lambda loss, count: {out: loss / count, divisor: count})
        elif has_total:
            schedule.total([losses], partials, lambda loss: {out: loss})

    return cross_entropy


def backward(problem: Problem, schedule: Schedule) -> PrimFunc:
    smoothing, is_soft = problem.statics["label_smoothing"], problem.has_probabilities
    is_by_row = problem.statics["reduction"] == "none"

    @T.prim_func
    def cross_entropy_backward(
        grad_out: schedule.per_row("grad_out") if is_by_row else schedule.single("grad_out"),
        input: schedule.matrix("input"),
        target: schedule.matrix("target") if is_soft else schedule.per_row("target"),
        weight: schedule.per_column("weight"),
        peak: schedule.per_row("peak"),
        log_sum: schedule.per_row("log_sum"),
        divisor: schedule.single("divisor") if problem.has("divisor") else ABSENT,
        grad_input: schedule.matrix("grad_input"),
    ) -> None:
        spread = _spread(problem, target, weight)
        for row in schedule.rows([input, target if is_soft else ABSENT], [weight], [peak, log_sum]):
            highest, logarithm = row.value_of(peak), row.value_of(log_sum)
            given = row.value_of(grad_out) / row.value_of(divisor) if problem.has("divisor") else row.value_of(grad_out)
            all_spread = row.sums(spread)[0] if problem.reduces else smoothing
            own = None if is_soft else _target_of(problem, row, target, weight)
            scale = given if own is None else T.Select(own.counts, given, T.float32(0))
            at_target = 0.0 if own is None else own.weight * (1 - smoothing) * scale
            all_shares = all_spread * scale + at_target
            share = _share(problem, spread, scale, own, at_target)
            row.write({grad_input: lambda at: exp(minus(at(input), highest) - logarithm) * all_shares - share(at)})

    return cross_entropy_backward


def _spread(problem: Problem, target: Buffer, weight: Buffer) -> Term:
    """A class's share, apart from what it has for being the target."""
    smoothing = problem.statics["label_smoothing"]
    even = T.float32(smoothing / problem.width)
    if problem.has_probabilities:
        return times(lambda at: at(target) * (1 - smoothing) + even, weight)
    return times(lambda at: even, weight)


def _surprise(peak: Expr, log_sum: Expr) -> Callable[[Expr], Expr]:
    """From a logit, -log p."""
    return lambda logit: minus(peak, logit) + log_sum


def _share(problem: Problem, spread: Term, scale: Expr, own: Target | None, at_target: Expr) -> Term:
    """A class's whole share, times `scale`."""
    if own is None:
        return lambda at: spread(at) * scale

    def as_target(at: Element) -> Expr:
        return T.Select(at.column == own.column, at_target, T.float32(0))

    return (lambda at: spread(at) * scale + as_target(at)) if problem.statics["label_smoothing"] else as_target


def _is_ignored(problem: Problem, target: Expr) -> Expr:
    return T.cast(target, "int64") == T.int64(problem.statics["ignore_index"])


def _is_valid(problem: Problem, target: Expr) -> Expr:
    index = T.cast(target, "int64")
    return T.Or(_is_ignored(problem, target), T.And(index >= 0, index < problem.width))


def _target_of(problem: Problem, row: Row, target: Buffer, weight: Buffer) -> Target:
    index = T.bind(T.cast(row.value_of(target), "int64"))
    column = T.bind(T.cast(T.max(T.min(index, problem.width - 1), 0), "int32"))
    own_weight = T.float32(1) if weight is ABSENT else T.bind(row.element_of(weight, column))
    return Target(T.Not(_is_ignored(problem, index)), column, own_weight)
