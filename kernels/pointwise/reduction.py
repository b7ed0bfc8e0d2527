"""How `sum_to_shape` walks over its input. No TileLang here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune import TensorSpec

from ..pieces.sizes import FLOATS
from . import layout
from .layout import Term


def covers(input: TensorSpec) -> bool:
    return input.dtype in FLOATS


@dataclass(frozen=True)
class Reduction:
    """`sums` results of `length` terms each. Both are counted in the order of the input's memory.

    Term `t` of sum `s` is at `offset(sum_start, s) + offset(term_offset, t)` in the source, and the sum goes to
    `offset(place, s)` in the contiguous result.
    """

    source: TensorSpec
    sums: int
    length: int
    sum_start: tuple[Term, ...]
    term_offset: tuple[Term, ...]
    place: tuple[Term, ...]
    along: bool  # whether the terms of a sum are neighbours, as in a row's sum; if not, the sums are, as for columns
    run: int  # of those neighbours, how many are evenly spaced

    @classmethod
    def of(cls, source: TensorSpec, shape: tuple[int, ...]) -> Reduction:
        if source.ndim and not isinstance(rows := source.shape[0], int):  # they vary, and are what is summed over
            return replace(cls.of(replace(source, shape=(2, *source.shape[1:])), shape), source=source, length=rows)
        places = layout.broadcast_strides(TensorSpec(shape, source.dtype), source.shape)
        strides = source.element_strides
        axes = [axis for axis in reversed(range(source.ndim)) if source.shape[axis] > 1]
        axes.sort(key=lambda axis: strides[axis] or math.inf)
        kept, summed = ([axis for axis in axes if bool(places[axis]) == keep] for keep in (True, False))

        def terms(group: list[int], steps: Sequence[int]) -> tuple[Term, ...]:
            return layout.terms_of((source.shape[axis], steps[axis]) for axis in group)

        sums, length = (math.prod(source.shape[axis] for axis in group) for group in (kept, summed))
        start, offset, along = terms(kept, strides), terms(summed, strides), not axes or axes[0] in summed
        nearest, count = (offset, length) if along else (start, sums)
        run = (nearest[0].size or count) if nearest and nearest[0].divisor == 1 else 1
        return cls(source, sums, length, start, offset, terms(kept, places), along, run)

    @property
    def step(self) -> int:
        """The distance between neighbours within a run."""
        return (self.term_offset if self.along else self.sum_start)[0].stride if self.run > 1 else 0

    @property
    def width(self) -> int:
        """The elements in the widest load."""
        near, far = (self.term_offset, self.sum_start) if self.along else (self.sum_start, self.term_offset)
        width = math.gcd(16 // self.source.itemsize, self.run, *(each.stride for each in far))
        while width > 1 and not layout.is_vector(near, self.source, width):
            width //= 2
        return width

    @property
    def is_large(self) -> bool:
        return isinstance(self.length, int) and layout.needs_64_bits(self.source.numel, self.source.extent)
