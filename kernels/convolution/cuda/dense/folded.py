"""`im2col` on folded copies of the input and the weight: see folded_configs.py. A gradient is unfolded afterwards."""

import math
from typing import Any

import tilelang.language as T

from autotune import Device, TensorSpec, Workload

from ....pieces.buffers import alias
from ....pieces.hopper import loop
from ....pieces.hopper.tiling import Tiling
from ....pieces.signatures import ABSENT, tensor
from ....pieces.types import Buffer, Expr, PrimFunc
from ...geometry import Pair
from ...problem import problem_of
from .folded_configs import folded_problem, product_of
from .im2col import epilogue_of
from .im2col_configs import weight_of

_THREADS = 256


def folded(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    problem = problem_of(workload)
    inner, specs = folded_problem(problem), list(problem.tensors.values())
    tiling = Tiling.of(product_of(problem), device, knobs)
    of_input, of_weight = (inner.input, problem.stride, problem.padding), (weight_of(inner), problem.stride, (0, 0))

    @T.prim_func
    def main(
        left: tensor(specs[0]),  # the input; for a gradient, grad_out
        right: tensor(specs[1]),  # the weight; for its gradient, the input
        bias: tensor(problem.bias),
        result: tensor(specs[-1]),
        images: T.Tensor((inner.input.numel,), problem.dtype),  # the folded input, or its gradient
        filters: T.Tensor((inner.weight.numel,), problem.dtype),  # likewise of the weight
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.splits > 1 else ABSENT,
    ) -> None:
        if problem.direction == "forward":
            _fold(tiling, right, filters, *of_weight)
            _fold(tiling, left, images, *of_input)
            loop.multiply(tiling, images, [filters], epilogue_of(tiling, result, bias), partials)
        elif problem.direction == "input":
            _fold(tiling, right, filters, *of_weight)
            loop.multiply(tiling, left, [filters], epilogue_of(tiling, images, bias), partials)
            _unfold(tiling, images, result, *of_input)
        else:
            _fold(tiling, right, images, *of_input)
            loop.multiply(tiling, left, [images], epilogue_of(tiling, filters, bias), partials)
            _unfold(tiling, filters, result, *of_weight)

    return main


def _position(index: Expr, spec: TensorSpec) -> list[Expr]:
    """Of an element of a dense tensor, by its place in memory."""
    return [index // max(stride, 1) % size for size, stride in zip(spec.shape, spec.element_strides, strict=True)]


@T.macro
def _fold(tiling: Tiling, source: Buffer, target: Buffer, spec: TensorSpec, stride: Pair, padding: Pair) -> None:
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


@T.macro
def _unfold(tiling: Tiling, source: Buffer, target: Buffer, spec: TensorSpec, stride: Pair, padding: Pair) -> None:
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
            target[image, channel, y, x] = T.if_then_else(is_inside, source[offset], T.cast(0, spec.dtype))
