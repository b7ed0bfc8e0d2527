"""A convolution on the Hopper main loop, and the batch norm after it.

In training the epilogue stores the convolution and sums its statistics, so the batch norm reads it once and not twice.
In inference the epilogue normalises, adds and activates, and the convolution itself never reaches memory.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import tilelang.language as T

from autotune import Device, Workload

from ....batch_norm.cuda.sums import Moments
from ....batch_norm.formulas import Forward
from ....pieces.hopper import loop
from ....pieces.hopper.results import Epilogue, Input, as_output
from ....pieces.signatures import ABSENT, tensor
from ....pieces.types import Buffer, Expr, PrimFunc
from ...cuda.dense.folded import fold_operands, redo_nans
from ...cuda.dense.folded_configs import adds_taps, folded_problem
from ...cuda.dense.im2col import epilogue_of
from ...cuda.dense.im2col_configs import weight_of
from ...problem import problem_of
from ..problem import norm_of
from . import channels
from .configs import FOLDED, IM2COL, Strategy, StripTiling
from .normalise import normalise
from .tally import MomentTally


def im2col(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    return _kernel(IM2COL, workload, device, knobs)


def folded(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    return _kernel(FOLDED, workload, device, knobs)


def _kernel(strategy: Strategy, workload: Workload, device: Device, knobs: Mapping[str, Any]) -> PrimFunc:
    problem, norm, tiling = problem_of(workload), norm_of(workload), strategy.tiling(workload, device, knobs)
    is_folded, inner, count = strategy is FOLDED, folded_problem(problem), problem.out_channels
    is_watched = is_folded and adds_taps(problem) and not norm.training
    shares = tiling.shares if isinstance(tiling, StripTiling) else 0

    @T.prim_func
    def main(
        input: tensor(problem.input),
        weight: tensor(problem.weight if is_folded else weight_of(problem)),
        bias: tensor(problem.bias),
        running_mean: tensor(norm.running_mean),  # (channels,), like the next three; any may be absent
        running_var: tensor(norm.running_var),
        norm_weight: tensor(norm.weight),
        norm_bias: tensor(norm.bias),
        residual: tensor(norm.x) if norm.residual else ABSENT,
        out: tensor(norm.x),
        convolved: tensor(norm.x) if norm.training else ABSENT,  # for the backward pass, like the next three
        mean: tensor(norm.saved),
        rstd: tensor(norm.saved),
        affine: tensor(norm.affine),
        moments: T.Tensor((count, shares, Moments.fields), "float32") if norm.training else ABSENT,
        centres: T.Tensor((count,), "float32") if norm.training else ABSENT,  # with the next two, the coefficients
        scales: T.Tensor((count,), "float32"),
        shifts: T.Tensor((count,), "float32"),
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.is_split else ABSENT,
        images: T.Tensor((inner.input.numel,), problem.dtype) if is_folded else ABSENT,  # as in dense/folded.py
        filters: T.Tensor((inner.weight.numel,), problem.dtype) if is_folded else ABSENT,
        not_finite: T.Tensor((1,), "int32") if is_watched else ABSENT,
        momentum: T.float32,
        eps: T.float32,
    ) -> None:
        formulas = Forward(norm, running_mean, running_var, norm_weight, norm_bias, mean, rstd, affine, momentum, eps)
        operands = (images, [filters]) if is_folded else (input, [weight])
        if is_folded:
            fold_operands(tiling, problem, input, weight, images, filters, not_finite)
        if norm.training:
            tally = MomentTally(tiling, convolved, norm.x, moments)
            loop.multiply(tiling, *operands, epilogue_of(tiling, convolved, bias)._replace(tally=tally), partials)
            channels.from_moments(tiling, formulas, moments, (centres, scales, shifts))
            normalise(tiling, formulas, (centres, scales, shifts), convolved, residual, out)
        else:
            channels.from_running(tiling, formulas, bias, scales, shifts)
            epilogue = _normalising(formulas, scales, shifts, residual, out)
            loop.multiply(tiling, *operands, epilogue, partials)
            if is_watched:  # the shifts have the bias
                redo_nans(tiling, problem, input, weight, ABSENT, out, not_finite, partial(_element, epilogue))

    return main


def _normalising(formulas: Forward, scales: Buffer, shifts: Buffer, residual: Buffer, out: Buffer) -> Epilogue:
    rows, columns = formulas.problem.x.numel // formulas.problem.channels, formulas.problem.channels
    added = [] if residual is ABSENT else [Input(residual, down=columns, across=1)]
    return Epilogue(
        outputs=[as_output(out, rows, columns)],
        inputs=[Input(scales, down=0, across=1), Input(shifts, down=0, across=1), *added],
        function=lambda total, scale, shift, *others: formulas.apply((0, scale, shift), (total, *others)),
    )


def _element(epilogue: Epilogue, total: Expr, index: Expr) -> Expr:
    """What the epilogue makes of one sum."""
    columns = epilogue.shape[-1]
    given = [each.at(epilogue.shape, index // columns, index % columns) for each in epilogue.inputs]
    return T.cast(epilogue.values([T.cast(total, "float32")], given)[0], total.dtype)
