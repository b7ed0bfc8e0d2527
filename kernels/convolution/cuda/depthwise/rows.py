"""A thread's part of the rows of a tensor: loads that give zeros past the edges, and stores that skip them."""

from collections.abc import Sequence
from functools import reduce

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ....pieces.buffers import alias, opaque, row_of
from ....pieces.types import Buffer, Expr, Index
from ....pieces.vectors import Vectors
from .configs import Patch, Walk
from .stencil import Stencil, digits


def all_of(*tests: Expr) -> Expr:
    return reduce(T.And, tests)


@T.macro
def coordinates(is_large: bool, values: Sequence[Index]) -> list[Expr]:
    """Integers that are wide enough for any index, in registers, so that TileLang does not repeat their divisions."""
    registers = T.alloc_local((len(values),), "int64" if is_large else "int32")
    for index, value in enumerate(values):
        registers[index] = value
    return row_of(registers)


class Images:
    """A tensor of images, in either layout."""

    def __init__(self, stencil: Stencil, buffer: Buffer, spec: TensorSpec) -> None:
        self.flat = alias(buffer, (spec.numel,), spec.dtype)
        self.channels_last, self.is_large = stencil.problem.channels_last, stencil.is_large
        _, self.channels, self.height, self.breadth = spec.shape

    def locate(self, index: Expr) -> list[Expr]:
        """The image, channel, row and column of the element at this place in memory."""
        if self.channels_last:
            channel, column, row, image = digits(index, self.channels, self.breadth, self.height)
        else:
            column, row, channel, image = digits(index, self.breadth, self.height, self.channels)
        return coordinates(self.is_large, [image, channel, row, column])

    def read(self, image: Index, channel: Index, row: Index, column: Index) -> Expr:
        if self.channels_last:
            index = ((image * self.height + row) * self.breadth + column) * self.channels + channel
        else:
            index = ((image * self.channels + channel) * self.height + row) * self.breadth + column
        return T.cast(self.flat[index], "float32")


class Rows:
    """A thread's `patch` of each row of one image, from `channel` on and in the `tile`th run of columns."""

    def __init__(self, buffer: Buffer, patch: Patch, image: Index, channel: Index, tile: Index) -> None:
        self.patch = patch
        self.views = {width: Vectors(buffer, patch.spec, width) for *_, width in (*patch.accesses, (patch.width,))}
        self.vectors = self.views[patch.width]
        _, channels, self.height, self.breadth = patch.spec.shape
        self.column = tile * patch.advance + patch.origin
        # Offsets count the widest vectors, so that TileLang can see that they are aligned.
        width = patch.width
        if patch.channels_last:
            self.line_pitch = channels // width
            self.row_pitch = self.breadth * self.line_pitch
            start = image * self.height * self.row_pitch + self.column * self.line_pitch + channel // width
        else:
            self.row_pitch = self.breadth // width
            self.line_pitch = self.height * self.row_pitch
            start = (image * channels + channel) * self.line_pitch + tile * (patch.advance // width)
            start += patch.origin // width
        self.start = opaque(start)

    def registers(self, rows: int) -> Buffer:
        words = self.patch.length * self.vectors.words // self.patch.width
        return T.alloc_local((rows * self.patch.lines, words), self.vectors.word)

    def element(self, registers: Buffer, slot: Index, column: Index, channel: Index) -> Expr:
        """`column` counts from the patch's origin."""
        line, lane = (column, channel) if self.patch.channels_last else (channel, column)
        return self.vectors.element(registers, slot * self.patch.lines + line, lane)

    def _vector(self, row: Index, line: Index) -> Expr:
        return self.start + row * self.row_pitch + T.cast(line, self.start.dtype) * self.line_pitch

    def _inside(self, row: Index, line: Index, lane: Index, lowest: int) -> Expr:
        """`lowest` is the first row that any thread can ask for."""
        column = self.column + (line if self.patch.channels_last else lane)
        tests = [row < self.height, column < self.breadth]
        return all_of(*tests, *[row >= 0] * (lowest < 0), *[column >= 0] * (self.patch.origin < 0))

    @inline
    def load(self, registers: Buffer, rows: int, first: Index, lowest: int) -> None:
        for slot in T.unroll(rows):
            for line in T.unroll(self.patch.lines):
                for run in self.patch.accesses:
                    self._load_run(registers, slot, first + slot, line, lowest, *run)

    @inline
    def _load_run(
        self, registers: Buffer, slot: Index, row: Index, line: Index, lowest: int, start: int, count: int, width: int
    ) -> None:
        view, held = self.views[width], slot * self.patch.lines + line
        for access in T.unroll(count):
            own = start // width + access
            for word in T.unroll(view.words):
                registers[held, own * view.words + word] = T.cast(0, view.word)
            if self._inside(row, line, own * width, lowest):
                vector = self._vector(row, line) * (self.patch.width // width) + own
                for word in T.vectorized(view.words):
                    registers[held, own * view.words + word] = view.as_words[vector, word]

    @inline
    def store(self, row: Index, values: Buffer, slot: Index) -> None:
        """`values` are by slot, column and channel."""
        patch = self.patch
        floats = T.alloc_local((patch.width,), "float32")
        for line in T.unroll(patch.lines):
            for access in T.unroll(patch.length // patch.width):
                for lane in T.unroll(patch.width):
                    if patch.channels_last:
                        floats[lane] = values[slot, line, access * patch.width + lane]
                    else:
                        floats[lane] = values[slot, access * patch.width + lane, line]
                if self._inside(row, line, access * patch.width, 0):
                    self.vectors.store(self._vector(row, line) + access, floats)


class Stream:
    """Rows in the order of a walk: step `s` takes `per_step` of them, from `s * per_step + lead` on."""

    def __init__(self, rows: Rows, walk: Walk, first_step: Expr, per_step: int, lead: int) -> None:
        self.rows, self.walk, self.per_step = rows, walk, per_step
        self.first, self.lowest = first_step * per_step + lead, walk.route.start * per_step + lead
        self.batch = walk.steps * per_step
        self.current = rows.registers(self.batch)
        self.ahead = rows.registers(self.batch) if walk.prefetch else self.current

    def before(self, steps: int) -> Buffer:
        """Loads the rows of the steps before the first."""
        count = steps * self.per_step
        registers = self.rows.registers(count)
        self.rows.load(registers, count, self.first - count, self.lowest - count)
        return registers

    @inline
    def begin(self) -> None:
        """Sends for the first turn's rows, if rows are prefetched."""
        if self.walk.prefetch:
            self.rows.load(self.ahead, self.batch, self.first, self.lowest)

    @inline
    def fetch(self, turn: Index) -> None:
        """Brings a turn's rows into `current`."""
        if self.walk.prefetch:
            for line in T.unroll(self.current.shape[0]):
                for word in T.unroll(self.current.shape[1]):
                    self.current[line, word] = self.ahead[line, word]
            # A row past the tensor is not loaded. A branch would keep the loads from moving among the products.
            following, past = self.first + (turn + 1) * self.batch, T.cast(self.rows.height, self.first.dtype)
            first = opaque(T.Select(turn + 1 < self.walk.turns, following, past))
            self.rows.load(self.ahead, self.batch, first, self.lowest + self.batch)
        else:
            self.rows.load(self.current, self.batch, self.first + turn * self.batch, self.lowest)
