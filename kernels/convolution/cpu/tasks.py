"""The grid of a CPU kernel, as a loop."""

import math
from collections.abc import Iterator

import tilelang.language as T

from ...pieces.types import Expr, Index


def tasks(*counts: int, parallel: bool) -> Iterator[list[Index]]:
    """Like `T.grid`, in a `T.Kernel` of its own. It yields once, so the loop's body is traced inside that kernel."""
    if parallel:
        with T.Kernel(math.prod(counts)) as index:
            T.sblock_attr({"lexical_alloc_scope": 1})  # each task then has its own local buffers
            yield _unravel(index, counts)
    else:
        with T.Kernel(1), T.serial(math.prod(counts)) as index:
            yield _unravel(index, counts)


def _unravel(index: Expr, counts: tuple[int, ...]) -> list[Index]:
    return [index // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts)]
