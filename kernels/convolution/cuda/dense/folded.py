"""`im2col` on folded copies of the input and the weight: see folded_configs.py. A gradient is unfolded afterwards.

Folding may add taps of zero to the weight. They change a sum only where they meet a NaN or an infinity, and then make
it NaN. So a result that is NaN is summed again, over the real taps alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilelang.language as T

from autotune import Device, TensorSpec, Workload

from ....pieces.buffers import alias, opaque, row_of, widened_if, zeros
from ....pieces.hopper import loop
from ....pieces.hopper.tiling import Tiling
from ....pieces.signatures import ABSENT, tensor
from ....pieces.sizes import ceil_div
from ....pieces.types import Buffer, Expr, PrimFunc
from ...geometry import Pair
from ...problem import Problem, problem_of
from .folded_configs import adds_taps, folded_problem, product_of
from .im2col import epilogue_of
from .im2col_configs import weight_of
from .limits import LARGE
from .memory import kept

_THREADS = 256
_FINITE = 3.4e38  # a larger float32 may round to an infinite TF32


def folded(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    problem = problem_of(workload)
    inner, specs = folded_problem(problem), list(problem.tensors.values())
    tiling = Tiling.of(product_of(problem), device, knobs)
    of_input, of_weight = (inner.input, problem.stride, problem.padding), (weight_of(inner), problem.stride, (0, 0))
    is_watched = adds_taps(problem) and problem.direction == "forward"

    @T.prim_func
    def main(
        left: tensor(specs[0]),  # the input; for a gradient, grad_out
        right: tensor(specs[1]),  # the weight; for its gradient, the input
        bias: tensor(problem.bias),
        result: tensor(specs[-1]),
        images: T.Tensor((inner.input.numel,), problem.dtype),  # the folded input, or its gradient
        filters: T.Tensor((inner.weight.numel,), problem.dtype),  # likewise of the weight
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.is_split else ABSENT,
        not_finite: T.Tensor((1,), "int32") if is_watched else ABSENT,  # whether any of the input is
    ) -> None:
        if problem.direction == "forward":
            fold_operands(tiling, problem, left, right, images, filters, not_finite)
            loop.multiply(tiling, images, [filters], epilogue_of(tiling, result, bias), partials)
            if is_watched:
                redo_nans(tiling, problem, left, right, bias, result, not_finite)
        elif problem.direction == "input":
            _fold(tiling, right, filters, *of_weight)
            loop.multiply(tiling, left, [filters], epilogue_of(tiling, images, bias), partials)
            redo = partial(_plain_sum, problem, left, right, bias) if adds_taps(problem) else None
            _unfold(tiling, images, result, *of_input, redo)
        else:
            _fold(tiling, right, images, *of_input)
            loop.multiply(tiling, left, [images], epilogue_of(tiling, filters, bias), partials)
            _unfold(tiling, filters, result, *of_weight)

    return main


@T.macro
def fold_operands(
    tiling: Tiling, problem: Problem, input: Buffer, weight: Buffer, images: Buffer, filters: Buffer, not_finite: Buffer
) -> None:
    """The forward pass's first two launches."""
    inner = folded_problem(problem)
    _fold(tiling, weight, filters, weight_of(inner), problem.stride, (0, 0))
    _fold(tiling, input, images, inner.input, problem.stride, problem.padding, not_finite)


def _position(index: Expr, spec: TensorSpec) -> list[Expr]:
    """Of an element of a dense tensor, by its place in memory."""
    return [index // max(stride, 1) % size for size, stride in zip(spec.shape, spec.element_strides, strict=True)]


@T.macro
def _fold(
    tiling: Tiling,
    source: Buffer,
    target: Buffer,
    spec: TensorSpec,
    stride: Pair,
    padding: Pair,
    not_finite: Buffer = ABSENT,
) -> None:
    """A thread fills a vector of `target`, whose shape and layout are the spec's."""
    (_, channels, height, width), lanes = map(int, source.shape), 16 // spec.itemsize
    vectors = alias(target, (spec.numel // lanes, lanes), spec.dtype)
    with T.Kernel(tiling.blocks_for(spec.numel // lanes, _THREADS), threads=_THREADS) as block:
        vector = block * _THREADS + T.get_thread_binding()
        values = T.alloc_local((lanes,), spec.dtype)
        T.pdl_sync()
        if vector < spec.numel // lanes:
            for lane in T.unroll(lanes):
                image, channel, row, column = _position(vector * lanes + lane, spec)
                down, across = channel // channels // stride[1], channel // channels % stride[1]
                y, x = row * stride[0] + down - padding[0], column * stride[1] + across - padding[1]
                values[lane] = T.cast(0, spec.dtype)
                if down < stride[0] and y >= 0 and y < height and x >= 0 and x < width:
                    values[lane] = source[image, channel % channels, y, x]
            for lane in T.vectorized(lanes):
                vectors[vector, lane] = values[lane]
            if not_finite is not ABSENT:
                size = sum([T.abs(T.cast(each, "float32")) for each in row_of(values)])
                if T.isnan(size) or size > _FINITE:  # TileLang negates a comparison as if there were no NaN
                    not_finite[0] = 1


@T.macro
def _unfold(
    tiling: Tiling,
    source: Buffer,
    target: Buffer,
    spec: TensorSpec,
    stride: Pair,
    padding: Pair,
    redo: Callable[[Sequence[Expr]], Expr] | None = None,
) -> None:
    """A thread writes an element. `spec` is of `source`, which lacks the last pixels if no tap reaches them."""
    shape = tuple(map(int, target.shape))
    with T.Kernel(tiling.blocks_for(math.prod(shape), _THREADS), threads=_THREADS) as block:
        index = block * _THREADS + T.get_thread_binding()
        T.pdl_sync()
        if index < math.prod(shape):
            image, channel, y, x = _position(index, TensorSpec(shape, spec.dtype).channels_last())
            row, column = (y + padding[0]) // stride[0], (x + padding[1]) // stride[1]
            within = (y + padding[0]) % stride[0] * stride[1] + (x + padding[1]) % stride[1]
            position = image, within * shape[1] + channel, row, column
            offset = sum([each * step for each, step in zip(position, spec.element_strides, strict=True)])
            is_inside = T.And(row < spec.shape[2], column < spec.shape[3])
            value = opaque(T.if_then_else(is_inside, source[offset], T.cast(0, spec.dtype)))
            target[image, channel, y, x] = value
            if redo is not None and T.isnan(T.cast(value, "float32")):
                target[image, channel, y, x] = redo((image, channel, y, x))


@T.macro
def redo_nans(
    tiling: Tiling,
    problem: Problem,
    input: Buffer,
    weight: Buffer,
    bias: Buffer,
    out: Buffer,
    not_finite: Buffer,
    finish: Callable[[Expr, Expr], Expr] = lambda total, index: total,
) -> None:
    """Reading the result would take a third as long as the product, so a finite input ends this launch at once.

    `finish` gives an element from its sum and its place in memory.
    """
    size = problem.out.numel
    blocks = tiling.blocks_for(min(size, 4 * tiling.device.units * _THREADS), _THREADS)
    flat = alias(out, (size,), problem.dtype)
    with T.Kernel(blocks, threads=_THREADS) as block:
        first = block * _THREADS + T.get_thread_binding()
        T.pdl_sync()
        if not_finite[0] != 0:
            for turn in T.serial(ceil_div(size, blocks * _THREADS)):
                index = widened_if(size >= LARGE, turn) * (blocks * _THREADS) + first
                if index < size:
                    value = T.cast(flat[index], "float32")
                    if T.isnan(value):
                        position = [kept(each) for each in _position(index, problem.out)]
                        flat[index] = finish(_plain_sum(problem, input, weight, bias, position), index)


def _read_by(problem: Problem, axis: int, place: Expr, tap: Expr) -> tuple[Expr, Expr, Expr]:
    """The source's row or column under a tap, whether the tap meets this place at all, and whether it lies inside."""
    stride, padding, size = problem.stride[axis], problem.padding[axis], problem.source.shape[2 + axis]
    is_forward = problem.direction == "forward"
    read = place * stride + tap - padding if is_forward else (place + padding - tap) // stride
    return read, is_forward or (place + padding - tap) % stride == 0, T.And(read >= 0, read < size)


@T.macro
def _plain_sum(problem: Problem, source: Buffer, weight: Buffer, bias: Buffer, position: Sequence[Expr]) -> Expr:
    """One element of the output, or of the input's gradient. It stops at a NaN, so that many of them cost little."""
    (image, channel, row, column), spec, total = position, problem.source, zeros(1, "float32")
    flat = alias(source, (spec.numel,), spec.dtype)  # channels-last
    if bias is not ABSENT:
        total[0] = T.cast(bias[channel], "float32")
    for tap in T.unroll(math.prod(problem.kernel), unroll_factor=1):
        down, across = tap // problem.kernel[1], tap % problem.kernel[1]
        y, meets_row, has_row = _read_by(problem, 0, row, down)
        x, meets_column, has_column = _read_by(problem, 1, column, across)
        if T.And(T.And(meets_row, meets_column), T.Not(T.isnan(total[0]))):
            line = kept(image, "int64" if spec.numel >= LARGE else "int32") * spec.shape[2] + y
            for other in T.unroll(spec.shape[1], unroll_factor=1):
                offset = (line * spec.shape[3] + x) * spec.shape[1] + other
                value = T.if_then_else(T.And(has_row, has_column), T.cast(flat[offset], "float32"), T.float32(0))
                pair = (channel, other) if problem.direction == "forward" else (other, channel)
                total[0] += value * T.cast(weight[(*pair, down, across)], "float32")
    return T.cast(total[0], spec.dtype)
