"""For ops that declare `varies`, with one such size. It does not import TileLang.

A kernel sees a symbol in its place, so a family lays out its work for a number, and then puts the symbol in. A
template's callbacks see the call's size, and judge by the greatest of its range: a winner then serves the whole range.
"""

import math
from itertools import pairwise

from autotune import TensorSpec, Workload

from .types import Expr, Index


def symbol_of(workload: Workload) -> "Expr | None":
    """The size that varies, if a kernel is being traced for it."""
    sizes = workload.dynamic_sizes.values() if workload.varies else ()
    return next((size for size in sizes if not isinstance(size, int)), None)


def with_numbers(workload: Workload) -> Workload:
    """The size is never 1, which would change how the tensors seem to lie in memory."""
    if not workload.varies:
        return workload
    is_traced = symbol_of(workload) is not None
    return workload.resized(lambda name, _: 2 if is_traced else max(workload.ranges[name][1], 2))


def may_be_any(count: Index) -> bool:
    """Whether it is, or may at run time be, more than 0."""
    return not isinstance(count, int) or count > 0


def as_rows(spec: TensorSpec, columns: int = 1) -> TensorSpec | None:
    """A view with one dimension in place of all but the last `columns`, if there is one."""
    split, strides = spec.ndim - columns, spec.element_strides
    moving = [(size, stride) for size, stride in zip(spec.shape[:split], strides, strict=False) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(moving)):
        return None
    shape = (math.prod(spec.shape[:split]), *spec.shape[split:])
    return TensorSpec(shape, spec.dtype, (moving[-1][1] if moving else 0, *strides[split:]), spec.align)
