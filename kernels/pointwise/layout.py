"""Broadcasting, the strides that PyTorch gives a result, and how an index finds its element in a strided tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from autotune import ArgumentError, TensorSpec

from ..pieces.types import Index


def broadcast_shape(tensors: Mapping[str, TensorSpec]) -> tuple[int, ...]:
    shape = [1] * max(spec.ndim for spec in tensors.values())
    for spec in tensors.values():
        for axis, size in enumerate(spec.shape, len(shape) - spec.ndim):
            if size != 1 and shape[axis] != 1 and size != shape[axis]:
                shapes = " and ".join(f"{name} {list(each.shape)}" for name, each in tensors.items())
                raise ArgumentError(f"the shapes of {shapes} do not broadcast")
            shape[axis] = shape[axis] if size == 1 else size
    return tuple(shape)


def broadcast_strides(spec: TensorSpec, shape: Sequence[int]) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(spec.shape, spec.element_strides, strict=True)]
    return [0] * (len(shape) - spec.ndim) + own


def memory_order(specs: Iterable[TensorSpec], shape: Sequence[int]) -> list[int]:
    """The result's axes, innermost first. As in PyTorch, the first operand that tells two axes apart orders them."""
    strides = [broadcast_strides(spec, shape) for spec in specs]

    def compare(inner: int, outer: int) -> int:
        for each in strides:
            if each[inner] == 0 or each[outer] == 0:
                continue
            if each[inner] != each[outer]:
                return 1 if each[inner] > each[outer] else -1
            if shape[inner] > shape[outer]:
                return 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            if (verdict := compare(order[other], order[moving])) < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return order


def dense(shape: Sequence[int], order: Sequence[int], dtype: str) -> TensorSpec:
    strides, stride = [0] * len(shape), 1
    for axis in order:
        strides[axis], stride = stride, stride * shape[axis]
    return TensorSpec(tuple(shape), dtype, tuple(strides))


def merged(spec: TensorSpec, shape: Sequence[int], groups: list[list[int]]) -> TensorSpec:
    """The view that has one dimension for each group of the axes of `shape`."""
    own, strides = (1,) * (len(shape) - spec.ndim) + spec.shape, broadcast_strides(spec, shape)
    sizes = [math.prod(shape[axis] for axis in axes) if any(own[axis] > 1 for axis in axes) else 1 for axes in groups]
    return TensorSpec(tuple(sizes), spec.dtype, tuple(strides[axes[-1]] for axes in groups), spec.align)


class Term(NamedTuple):
    """Adds `index // divisor % size * stride` to an offset. The outermost has no `size`."""

    divisor: Index
    size: Index | None
    stride: Index


def terms_of(dimensions: Iterable[tuple[int, int]]) -> tuple[Term, ...]:
    """From sizes and strides, innermost first. Dimensions that continue each other in memory become one."""
    runs: list[tuple[int, int, int]] = []
    count = 1
    for size, stride in dimensions:
        if size != 1 and stride != 0:
            last_divisor, last_size, last_stride = runs[-1] if runs else (0, 0, 0)
            if last_divisor * last_size == count and last_stride * last_size == stride:
                runs[-1] = last_divisor, last_size * size, last_stride
            else:
                runs.append((count, size, stride))
        count *= size
    return tuple(Term(divisor, None if divisor * size == count else size, stride) for divisor, size, stride in runs)


def offset(terms: Sequence[Term], index: Index) -> Index:
    """Where the element with this index lies in memory."""
    total = index * 0
    for divisor, size, stride in terms:
        total += (index // divisor if size is None else index // divisor % size) * stride
    return total


def is_vector(terms: Sequence[Term], spec: TensorSpec, width: int) -> bool:
    """Whether each run of `width` indices is one aligned load."""
    if not terms or terms[0].divisor != 1 or terms[0].stride != 1 or spec.align < min(width * spec.itemsize, 16):
        return False
    return (terms[0].size or 0) % width == 0 and all(each.stride % width == 0 for each in terms[1:])


def needs_64_bits(*counts: int) -> bool:
    """The margin is for positions past the end, which are computed before they are tested."""
    return max(counts) >= 2**31 - 2**27
