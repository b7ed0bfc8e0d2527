"""A matrix product as the main loop sees it. Positions may be numbers or a kernel's expressions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..sizes import ceil_div
from ..types import Index

STEP_BYTES = 128
"""Of the depth in each step: the longest run that TMA can swizzle."""


class Window(NamedTuple):
    """The pixels that an im2col map walks over: from `lower` to `upper` beyond the last one. Pairs are (x, y)."""

    lower: tuple[int, int]
    upper: tuple[int, int]
    stride: tuple[int, int]


class View(NamedTuple):
    """A tensor as TMA sees it, with the contiguous dimension first. `pitches` are the others' strides, in elements."""

    sizes: tuple[Index, ...]
    pitches: tuple[Index, ...]
    window: Window | None = None

    @property
    def span(self) -> Index:
        """Its elements in memory, near enough."""
        return max(size * pitch for size, pitch in zip(self.sizes[1:], self.pitches, strict=True))


class Operand(Protocol):
    """TMA copies it in *boxes*. A box is some *runs* of neighbouring elements, one for each index of dimension 1."""

    @property
    def view(self) -> View: ...

    @property
    def along_depth(self) -> bool:
        """Whether runs lie along the depth. Otherwise they lie along the product's rows or columns."""

    @property
    def unit(self) -> int:
        """If runs do not lie along the depth, their length must divide this. 0 allows any."""

    def corner(self, position: Index, depth: Index, phase: Index) -> tuple[Index, ...]:
        """The coordinates of the box that starts at this row or column, and at this depth."""


@dataclass(frozen=True)
class Plain:
    """An operand that is a matrix in memory."""

    extent: Index  # its rows or columns in the product
    depth: Index
    pitch: int
    along_depth: bool
    unit: int = 0

    @property
    def view(self) -> View:
        return View(self.corner(self.extent, self.depth, 0), (self.pitch,))

    def corner(self, position: Index, depth: Index, phase: Index) -> tuple[Index, ...]:
        return (depth, position) if self.along_depth else (position, depth)


class Phases(Protocol):
    """Several products of the same rows and columns, whose results interleave in one matrix."""

    @property
    def count(self) -> int: ...

    def steps(self, phase: Index) -> Index:
        """There may be none."""

    def result_row(self, row: Index, phase: Index) -> tuple[Index, list[tuple[Index, int]]]:
        """Also pairs of an index and its limit. The row exists if each is below its limit."""


@dataclass(frozen=True)
class Product:
    """`left` is `rows` by `depth`, and `right` is `depth` by `columns`. TMA reads zeros outside them.

    There are `factors` right operands of one form, each with sums of its own, which only the epilogue combines.
    """

    rows: Index
    columns: Index
    depth: Index
    dtype: str
    left: Operand
    right: Operand
    factors: int = 1
    phases: Phases | None = None
    rows_vary: bool = False  # at run time, and `rows` is then a symbol or the most of a range

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def step_depth(self) -> int:
        return STEP_BYTES // self.itemsize

    @property
    def steps(self) -> Index:
        return ceil_div(self.depth, self.step_depth)

    @property
    def phase_count(self) -> int:
        return self.phases.count if self.phases else 1
