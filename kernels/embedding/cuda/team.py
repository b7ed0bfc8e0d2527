"""Teams of CUDA threads, each of which holds one tile of a row in its registers. `configs.Layout` has their shape."""

from collections.abc import Callable, Iterable

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ...pieces.buffers import opaque
from ...pieces.sizes import WARP, ceil_div
from ...pieces.types import Buffer, Expr, Index
from ...pieces.vectors import Vectors
from ..lookups import wide
from ..quantizer import Quantizer
from .configs import Layout

_ANY_SIZE = 2**60  # keeps every index in 64 bits


def rolled(count: Expr) -> Iterable[Expr]:
    """A loop that nvcc leaves rolled. Most make a trip or two, and unrolling them costs registers."""
    return T.unroll(count, unroll_factor=1)


def blocks_for(items: Expr, layout: Layout, threads: int, whole_rows: bool = False) -> Expr:
    """The grid that has a team for each tile of each item, or with `whole_rows` for each item."""
    teams = wide(items) * (1 if whole_rows else layout.tiles)
    return T.cast(ceil_div(teams, threads // layout.lanes), "int32")


class Team:
    """One thread's view of its team, which works on one `tile` of one `item`: a bag, say, or a few lookups.

    A team with `whole_rows` visits every tile itself. Below, `element` counts the thread's own elements of a tile.
    """

    def __init__(self, layout: Layout, block: Expr, threads: int, whole_rows: bool = False) -> None:
        self.layout = layout
        thread, tiles = T.get_thread_binding(), 1 if whole_rows else layout.tiles
        number = wide(block) * (threads // layout.lanes) + wide(thread // layout.lanes)
        # In registers, since TileLang spends seconds on simplifying the indices that it can trace to a thread's number.
        self.item = opaque(T.cast(number // tiles, "int32"))
        self.lane = opaque(thread % layout.lanes) if layout.lanes > 1 else 0
        self.tile = opaque(T.cast(number % tiles, "int32")) if tiles > 1 else 0
        # The teams of a warp may be at different points, so a shuffle names only its own.
        self.mask = T.uint32(2**layout.lanes - 1) << T.cast(thread % WARP - self.lane, "uint32")

    def vector(self, tile: Index, chunk: Index) -> Index:
        """Neighbouring lanes take neighbouring vectors, so their loads coalesce."""
        return (tile * self.layout.chunks + chunk) * self.layout.lanes + self.lane

    def readable_vector(self, tile: Index, chunk: Index) -> Index:
        """Past the end of the row it is the last vector again, so a load needs no branch."""
        vector = self.vector(tile, chunk)
        return T.min(vector, self.layout.vectors - 1) if self.layout.overhangs else vector

    def owns_vector(self, tile: Index, chunk: Index) -> Expr:
        return self.vector(tile, chunk) < self.layout.vectors if self.layout.overhangs else T.bool(True)

    def owns(self, tile: Index, element: Index) -> Expr:
        return self.owns_vector(tile, element // self.layout.width)

    def column(self, element: Index) -> Expr:
        width = self.layout.width
        return wide(self.readable_vector(self.tile, element // width) * width + element % width)

    def vote(self, condition: Expr) -> Expr:
        """A word whose bit `lane` is that lane's condition."""
        of_warp = T.cast(T.ballot_sync(condition, self.mask), "uint32") & self.mask
        return of_warp >> T.cast(T.get_thread_binding() % WARP - self.lane, "uint32")

    @inline
    def all_reduce(self, register: Buffer, combine: Callable[[Expr, Expr], Expr]) -> None:
        other = T.alloc_var(register.dtype)
        for level in T.unroll(self.layout.lanes.bit_length() - 1):
            other = T.shfl_xor(register[0], 1 << level, mask=self.mask)
            register[0] = combine(register[0], other)


class Matrix:
    """Moves one thread's part of a row between `buffer` and registers. Without `strides`, the buffer is contiguous."""

    def __init__(self, team: Team, buffer: Buffer, strides: tuple[int, ...] | None = None) -> None:
        self.team, self.layout = team, team.layout
        self.vectors = Vectors(buffer, TensorSpec((_ANY_SIZE,), str(buffer.dtype)), self.layout.width)
        self.strides = strides or (self.layout.vectors * self.layout.width, 1)

    def _at(self, row: Index, vector: Index) -> Expr:
        return wide(row) * (self.strides[0] // self.layout.width) + wide(vector) * self.strides[1]

    def registers(self, slots: int) -> Buffer:
        """Room for a tile of each of this many rows."""
        return self.vectors.registers(slots * self.layout.chunks)

    @inline
    def load(self, registers: Buffer, slot: Index, row: Index, tile: Index) -> None:
        for chunk in T.unroll(self.layout.chunks):
            vector = self.team.readable_vector(tile, chunk)
            self.vectors.load(registers, slot * self.layout.chunks + chunk, self._at(row, vector))

    def value(self, registers: Buffer, slot: Index, element: Index) -> Expr:
        """One that was loaded, as float32."""
        width = self.layout.width
        return self.vectors.element(registers, slot * self.layout.chunks + element // width, element % width)

    @inline
    def store(self, row: Index, floats: Buffer) -> None:
        part = T.alloc_local((self.layout.width,), "float32")
        for chunk in T.unroll(self.layout.chunks):
            for lane in T.unroll(self.layout.width):
                part[lane] = floats[chunk * self.layout.width + lane]
            if self.team.owns_vector(self.team.tile, chunk):
                self.vectors.store(self._at(row, self.team.vector(self.team.tile, chunk)), part)

    @inline
    def calibrate(self, quantizer: Quantizer, registers: Buffer, slot: Index, row: Expr) -> None:
        """Give the quantizer the scale and zero point of `row`, of which `slot` holds a tile."""
        if quantizer.observes:
            quantizer.reset_range()
            if self.layout.tiles == 1:
                for element in T.unroll(self.layout.elements):
                    quantizer.observe(self.value(registers, slot, element))
            else:  # the range is the whole row's, so each of its teams reads all of it
                spare = self.registers(1)
                for tile in T.serial(self.layout.tiles):
                    self.load(spare, 0, row, tile)
                    for element in T.unroll(self.layout.elements):
                        quantizer.observe(self.value(spare, 0, element))
            self.team.all_reduce(quantizer.low, T.min)
            self.team.all_reduce(quantizer.high, T.max)
        if quantizer.active:
            quantizer.set_qparams(row)
