"""A loop that decides at run time whether to use threads."""

from collections.abc import Iterator

import tilelang.language as T

from ...pieces.types import Expr


def parallel_if(condition: Expr, count: Expr) -> Iterator[Expr]:
    """`for index in parallel_if(condition, count)` is a grid on PyTorch's threads, or else a serial loop.

    One kernel serves any number of lookups, and for a few, waking the threads costs more than it saves.
    TileLang traces the body of a loop over a Python iterator once for each item: here, once in each branch.
    """
    with T.If(condition):
        with T.Then(), T.Kernel(count) as index:
            # Otherwise TileLang hoists the local buffers above a serial step, and then keeps to one thread.
            T.sblock_attr({"lexical_alloc_scope": 1})
            yield index
        with T.Else(), T.serial(count) as index:
            yield index
