"""A thread's float32 sums, where a NaN among them calls for a second, more careful pass."""

import tilelang.language as T

from ...pieces.buffers import zeros
from ...pieces.types import Buffer, Expr


@T.macro
def magnitude(sums: Buffer) -> Expr:
    """The total of their absolute values. It is NaN if and only if one of them is, and costs one addition each."""
    total = zeros(1, "float32")
    for index in T.unroll(sums.shape[0]):
        total[0] += T.abs(sums[index])
    return total[0]
