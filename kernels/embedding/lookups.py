"""What the indices and offsets mean, as expressions for the kernels of both devices.

A *lookup* is one element of `input`, and its *position* is its place there. The numbers of lookups and of bags are
run-time sizes, so one kernel serves every batch. Kernels see each tensor that is shaped like `input` as flat.
"""

import tilelang.language as T

from ..pieces.halves import widen
from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Expr, Index
from .problem import Problem


def wide(value: Index) -> Expr:
    return T.cast(value, "int64")


def size_value(size: Expr) -> Expr:
    """A run-time size as a plain value. A macro would rename the bare size, and the launch finds it by its name."""
    return size & (2**31 - 1)


def _within(value: Expr, limit: Index) -> Expr:
    return T.And(value >= 0, value < limit)


class Lookups:
    """The indices. A backward kernel of a bag also gives the number of `bags`, and what the forward pass saved."""

    def __init__(
        self,
        problem: Problem,
        input: Buffer,
        per_sample_weights: Buffer = ABSENT,
        bags: Index = 0,
        bag_of: Buffer = ABSENT,
        sizes: Buffer = ABSENT,
    ) -> None:
        self.problem, self.input, self.per_sample_weights = problem, input, per_sample_weights
        self.bags, self.bag_of, self.sizes = size_value(bags), bag_of, sizes
        self.count = size_value(input.shape[0])
        self.elements = wide(self.count) * problem.dim  # of all the rows that are looked up

    def is_row(self, index: Expr) -> Expr:
        return _within(index, self.problem.rows)

    def is_used(self, index: Expr) -> Expr:
        """Whether it is a row, and not the padding."""
        padding = self.problem.padding
        return self.is_row(index) if padding < 0 else T.And(self.is_row(index), index != padding)

    def row(self, position: Expr) -> Expr:
        """The row of the table that is looked up. A bad index gives 0, so that it is safe to read."""
        index = self.input[position]
        return T.Select(self.is_row(index), T.cast(index, "int32"), 0)

    def has_bag(self, position: Expr) -> Expr:
        """A lookup past the last offset has none."""
        return T.bool(True) if self.bag_of is ABSENT else _within(self.bag_of[position], self.bags)

    def has_gradient(self, position: Expr) -> Expr:
        return T.And(self.has_bag(position), self.is_used(self.input[position]))

    def bag(self, position: Expr) -> Expr:
        """The row of `grad_out` that a lookup gets. One with no bag gives 0, so that it is safe to read."""
        if self.bag_of is ABSENT:
            return position
        return T.Select(self.has_bag(position), T.cast(self.bag_of[position], "int32"), 0)

    def factor(self, position: Expr) -> Expr:
        """What a lookup's row is multiplied by on the way into its bag, as float32."""
        if self.problem.weighted:
            stored = self.per_sample_weights[position]  # a CPU kernel holds 16-bit floats as their bits
            return widen(stored, self.problem.dtype) if stored.dtype == "uint16" else T.cast(stored, "float32")
        if self.problem.mode == "mean":
            return 1 / T.cast(T.max(self.sizes[self.bag(position)], 1), "float32")
        return T.float32(1)


class Bags:
    """How `count` bags divide the lookups: at `offsets`, or without them in equal parts."""

    def __init__(self, lookups: Lookups, count: Expr, offsets: Buffer) -> None:
        self.lookups, self.count, self.offsets = lookups, size_value(count), offsets

    def edge(self, bag: Expr) -> Expr:
        """Where a bag starts, or for `count` where the last one ends. It is unchecked, and int64."""
        if self.offsets is ABSENT:
            return wide(bag) * wide(T.truncdiv(self.lookups.count, self.count))
        if self.lookups.problem.include_last_offset:
            return wide(self.offsets[bag])
        return T.Select(bag < self.count, wide(self.offsets[T.min(bag, self.count - 1)]), wide(self.lookups.count))

    def is_valid(self, bag: Expr, begin: Expr, end: Expr) -> Expr:
        """Whether these edges are in order and within `input`, and the first bag starts at 0."""
        starts_well = T.And(T.Or(bag > 0, begin == 0), begin >= 0)
        return T.And(starts_well, T.And(begin <= end, end <= wide(self.lookups.count)))
