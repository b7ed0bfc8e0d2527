"""The first half of a table's dense gradient: steps that `counted` and `radix` share as they group lookups by row.

Both give each lookup a *slot*, so that the slots of one row are adjacent, and fill these buffers:

    keys[half, slot]    its row of the table; `rows` for a lookup that has no gradient
    sources[slot]       its row of `grad_out`
    factors[slot]       its share of that, if the shares are not all 1
    ranges[row]         the row's first slot, and the one past its last; zeros if it is never looked up

`keys` has two halves, so that a step can read one and write the other.
"""

import tilelang.language as T

from ...pieces.signatures import ABSENT
from ...pieces.sizes import WARP
from ...pieces.types import Buffer, Expr
from ..lookups import Lookups
from .assertions import require

THREADS = 256


@T.macro
def checked_key(lookups: Lookups, position: Expr) -> Expr:
    index = lookups.input[position]
    require(T.Or(lookups.is_row(index), T.Not(lookups.has_bag(position))), "bad_index")
    key = T.alloc_var("int32")
    key = T.Select(lookups.has_gradient(position), T.cast(index, "int32"), lookups.problem.rows)
    return key


@T.macro
def fill_slot(sources: Buffer, factors: Buffer, slot: Expr, lookups: Lookups, position: Expr) -> None:
    sources[slot] = lookups.bag(position)
    if factors is not ABSENT:
        factors[slot] = lookups.factor(position)


@T.macro
def counter() -> Buffer:
    """A register that starts at 0, and that a macro can update."""
    value = T.alloc_local((1,), "int32")
    value[0] = 0
    return value


@T.macro
def scan_warp(value: Expr, before: Buffer, total: Buffer) -> None:
    """Sets `before[0]` to `total[0]` plus the values of the lower lanes, and adds the warp's sum to `total[0]`."""
    running = T.alloc_var("int32", init=value)
    other = T.alloc_var("int32")
    for level in T.unroll(WARP.bit_length() - 1):
        other = T.shfl_up(running, 1 << level)
        running += T.Select(T.get_thread_binding() % WARP >= 1 << level, other, 0)
    before[0] = total[0] + running - value
    other = T.shfl_sync(running, WARP - 1)
    total[0] += other
