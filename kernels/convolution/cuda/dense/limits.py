"""Sizes that the strategies share."""

BLOCK = 16
"""A warp multiplies blocks of 16 by 16."""
LARGE = 2**30
"""From here on indices are int64. It leaves int32 room for the tiles that overhang a tensor."""
MOST_PARTIALS = 2**26
"""Elements of scratch memory for a split sum."""


def power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()
