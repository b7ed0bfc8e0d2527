"""One channel after another, on one thread: convolve it and sum its statistics in float64, then normalise it."""

from collections.abc import Sequence

import tilelang.language as T

from autotune import Workload

from ....batch_norm.cpu.runs import store
from ....batch_norm.cpu.task import stored_tensor
from ....batch_norm.formulas import Forward
from ....pieces.buffers import opaque, zeros
from ....pieces.halves import widen
from ....pieces.signatures import ABSENT
from ....pieces.types import Buffer, Expr, PrimFunc
from ...problem import Problem, problem_of
from ..problem import norm_of


def direct(workload: Workload) -> PrimFunc:
    problem, norm = problem_of(workload), norm_of(workload)

    @T.prim_func
    def main(
        input: stored_tensor(problem.input),
        weight: stored_tensor(problem.weight),
        bias: stored_tensor(problem.bias),
        running_mean: stored_tensor(norm.running_mean),
        running_var: stored_tensor(norm.running_var),
        norm_weight: stored_tensor(norm.weight),
        norm_bias: stored_tensor(norm.bias),
        residual: stored_tensor(norm.x) if norm.residual else ABSENT,
        out: stored_tensor(norm.x),
        convolved: stored_tensor(norm.x) if norm.training else ABSENT,
        mean: stored_tensor(norm.saved),
        rstd: stored_tensor(norm.saved),
        affine: stored_tensor(norm.affine),
        momentum: T.float32,
        eps: T.float32,
    ) -> None:
        formulas = Forward(norm, running_mean, running_var, norm_weight, norm_bias, mean, rstd, affine, momentum, eps)
        with T.Kernel(1):
            for channel in T.serial(problem.out_channels):
                totals = zeros(3, "float64")  # the pivot, and the sums about it
                if norm.training:
                    for image, row, column in T.grid(problem.batch, *problem.out_size):
                        place = image, channel, row, column
                        store(convolved, place, _sum_at(problem, input, weight, bias, place), norm)
                        value = T.cast(widen(convolved[place], problem.dtype), "float64")
                        totals[0] = T.Select(image + row + column == 0, value, totals[0])
                        totals[1] += value - totals[0]
                        totals[2] += (value - totals[0]) * (value - totals[0])
                sums, parameters = [norm.length, totals[0], totals[1], totals[2]], formulas.parameters(channel)
                coefficients = [opaque(each) for each in formulas.coefficients(sums, parameters)]
                for record in formulas.records(sums, parameters):
                    store(record.tensor, (channel,), record.value, norm)
                if norm.has_affine:
                    formulas.record_affine(channel, sums, parameters)
                for image, row, column in T.grid(problem.batch, *problem.out_size):
                    place = image, channel, row, column
                    x = (
                        widen(convolved[place], problem.dtype)
                        if norm.training
                        else _sum_at(problem, input, weight, bias, place)
                    )
                    added = [widen(residual[place], problem.dtype)] if norm.residual else []
                    store(out, place, formulas.apply(coefficients, [x, *added])[0], norm)

    return main


@T.macro
def _sum_at(problem: Problem, input: Buffer, weight: Buffer, bias: Buffer, place: Sequence[Expr]) -> Expr:
    (image, channel, row, column), total, inner = place, zeros(1, "float32"), problem.weight.shape[1]
    first = channel // (problem.out_channels // problem.groups) * inner
    if bias is not ABSENT:
        total[0] = widen(bias[channel], problem.dtype)
    for down, across in T.grid(*problem.kernel):
        y = row * problem.stride[0] + down * problem.dilation[0] - problem.padding[0]
        x = column * problem.stride[1] + across * problem.dilation[1] - problem.padding[1]
        is_inside = y >= 0 and y < problem.in_size[0] and x >= 0 and x < problem.in_size[1]
        for other in T.serial(inner):  # padding is multiplied as zeros
            value = T.if_then_else(is_inside, widen(input[image, first + other, y, x], problem.dtype), T.float32(0))
            total[0] += value * widen(weight[channel, other, down, across], problem.dtype)
    return total[0]
