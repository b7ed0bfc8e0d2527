"""The kernels of softmax and log-softmax. row.py has the language."""

# ruff: noqa: B023 - a loop over rows is traced once, and a pass uses its terms at once

import tilelang.language as T

from ..pieces.types import Buffer, PrimFunc
from .c_math import exp, log, minus
from .problem import Problem
from .row import Schedule, Term


def forward(problem: Problem, schedule: Schedule) -> PrimFunc:
    @T.prim_func
    def softmax(input: schedule.matrix("input"), out: schedule.matrix("out")) -> None:
        x = _cast(schedule, input)
        for row in schedule.rows([input]):
            if problem.op == "softmax":
                powers = row.exponentials(x, keep=True)
                inverse = 1 / powers.total
                row.write({out: lambda at: powers.each(at) * inverse})
            else:
                powers = row.exponentials(x)
                log_sum = log(powers.total)
                row.write({out: lambda at: minus(x(at), powers.peak) - log_sum})

    return softmax


def backward(problem: Problem, schedule: Schedule) -> PrimFunc:
    @T.prim_func
    def softmax_backward(
        grad_out: schedule.matrix("grad_out"), out: schedule.matrix("out"), grad_input: schedule.matrix("grad_input")
    ) -> None:
        for row in schedule.rows([grad_out, out]):
            if problem.op == "softmax_backward":
                average = row.sums(lambda at: at(grad_out) * at(out))[0]
                row.write({grad_input: lambda at: minus(at(grad_out), average) * at(out)})
            else:
                total = row.sums(lambda at: at(grad_out))[0]
                row.write({grad_input: lambda at: at(grad_out) - exp(at(out)) * total})

    return softmax_backward


def _cast(schedule: Schedule, input: Buffer) -> Term:
    """PyTorch casts the input to the result's dtype first."""
    dtype = schedule.problem.specs["out"].dtype
    return lambda at: at(input) if dtype == schedule.dtype_of(input) else schedule.rounded(at(input), dtype)
