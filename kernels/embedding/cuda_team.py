"""Teams of CUDA threads, each of which holds one tile of a row."""

from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.program import opaque
from ..pieces.vectors import Vectors
from ..sizes import WARP, ceil_div
from . import quantizer
from .geometry import Layout
from .lookups import Lookups, wide

# T.device_assert is left out of a kernel that is built where there is no card.
SOURCE = f"""{quantizer.SOURCE}
#ifndef EMBEDDING_ASSERTIONS
#define EMBEDDING_ASSERTIONS
#undef NDEBUG
#include <assert.h>
static __device__ __forceinline__ void embedding_bad_index() {{ assert(!"an embedding index is out of range"); }}
static __device__ __forceinline__ void embedding_bad_offsets() {{
  assert(!"offsets must start at 0, never decrease, and not exceed the length of input");
}}
#endif
"""
_ANY_SIZE = 2**60  # keeps every index in 64 bits


@T.macro
def require(condition: Any, fault: str) -> None:
    if T.Not(condition):
        T.call_extern("void", f"embedding_{fault}")


def as_float(value: Any) -> Any:
    return T.cast(value, "float32")


def rolled(count: Any) -> Any:
    """A loop that nvcc leaves rolled. Most make a trip or two, and unrolling them costs registers."""
    return T.unroll(count, unroll_factor=1)


def blocks(items: Any, lanes: int, threads: int) -> Any:
    return T.cast(ceil_div(wide(items), threads // lanes), "int32")


class Matrix:
    """One thread's access to a tensor of rows. Loads past the end of a row repeat its last vector."""

    def __init__(self, team: "Team", name: str, dtype: str) -> None:
        self.team, self.layout, problem = team, team.layout, team.lookups.problem
        self.vectors = Vectors(team.lookups.buffers[name], TensorSpec((_ANY_SIZE,), dtype), self.layout.width)
        self.strides = problem.tensors[name].element_strides if name == "weight" else (problem.dim, 1)

    def _at(self, row: Any, vector: Any) -> Any:
        return wide(row) * (self.strides[0] // self.layout.width) + wide(vector) * self.strides[1]

    def registers(self, slots: int) -> Any:
        return self.vectors.registers(slots * self.layout.chunks)

    @inline
    def load(self, registers: Any, slot: Any, row: Any, tile: Any) -> None:
        for chunk in T.unroll(self.layout.chunks):
            vector = self.team.readable(tile, chunk)
            self.vectors.load(registers, slot * self.layout.chunks + chunk, self._at(row, vector))

    def element(self, registers: Any, slot: Any, held: Any) -> Any:
        """`held` counts the thread's elements of the tile."""
        width = self.layout.width
        return self.vectors.element(registers, slot * self.layout.chunks + held // width, held % width)

    @inline
    def store(self, row: Any, floats: Any) -> None:
        part = T.alloc_local((self.layout.width,), "float32")
        for chunk in T.unroll(self.layout.chunks):
            for lane in T.unroll(self.layout.width):
                part[lane] = floats[chunk * self.layout.width + lane]
            if self.team.owns(self.team.tile, chunk):
                self.vectors.store(self._at(row, self.team.vector(self.team.tile, chunk)), part)


class Team:
    """One thread's view of its team, which works on `item`. A team with `whole_rows` visits every tile itself."""

    def __init__(self, lookups: Lookups, layout: Layout, block: Any, threads: int, whole_rows: bool = False) -> None:
        self.lookups, self.layout, self.held = lookups, layout, layout.chunks * layout.width
        thread, tiles = T.get_thread_binding(), 1 if whole_rows else layout.tiles
        number = wide(block) * (threads // layout.lanes) + wide(thread // layout.lanes)
        # In registers, since TileLang spends seconds on simplifying the indices that it can trace to a thread's number.
        self.item = opaque(T.cast(number // tiles, "int32"))
        self.lane = opaque(thread % layout.lanes) if layout.lanes > 1 else 0
        self.tile = opaque(T.cast(number % tiles, "int32")) if tiles > 1 else 0
        # The teams of a warp may be at different points, so a shuffle names only its own.
        self.mask = T.uint32(2**layout.lanes - 1) << T.cast(thread % WARP - self.lane, "uint32")

    def matrix(self, name: str, dtype: str | None = None) -> Matrix:
        return Matrix(self, name, dtype or self.lookups.problem.dtype)

    def floats(self) -> Any:
        return T.alloc_local((self.held,), "float32")

    def vector(self, tile: Any, chunk: Any) -> Any:
        return (tile * self.layout.chunks + chunk) * self.layout.lanes + self.lane

    def readable(self, tile: Any, chunk: Any) -> Any:
        vector = self.vector(tile, chunk)
        return T.min(vector, self.layout.vectors - 1) if self.layout.overhangs else vector

    def owns(self, tile: Any, chunk: Any) -> Any:
        return self.vector(tile, chunk) < self.layout.vectors if self.layout.overhangs else T.bool(True)

    def owns_element(self, tile: Any, held: Any) -> Any:
        return self.owns(tile, held // self.layout.width)

    def column(self, held: Any) -> Any:
        width = self.layout.width
        return wide(self.readable(self.tile, held // width) * width + held % width)

    @inline
    def reduce(self, register: Any, combine: Any) -> None:
        other = T.alloc_var(register.dtype)
        for level in T.unroll(self.layout.lanes.bit_length() - 1):
            other = T.shfl_xor(register[0], 1 << level, mask=self.mask)
            register[0] = combine(register[0], other)

    @inline
    def _observe(self, levels: quantizer.Quantizer, table: Matrix, registers: Any, slot: Any) -> None:
        for held in T.unroll(self.held):
            levels.observe(table.element(registers, slot, held))

    @inline
    def prepare(self, levels: quantizer.Quantizer, table: Matrix, registers: Any, slot: Any, row: Any) -> None:
        """Find how to quantize the row, of which `slot` holds a tile."""
        if self.lookups.problem.observes:
            levels.forget()
            if self.layout.tiles == 1:
                self._observe(levels, table, registers, slot)
            else:
                spare = table.registers(1)
                for tile in T.serial(self.layout.tiles):
                    table.load(spare, 0, row, tile)
                    self._observe(levels, table, spare, 0)
            self.reduce(levels.low, T.min)
            self.reduce(levels.high, T.max)
        if levels.active:
            levels.settle(row)
