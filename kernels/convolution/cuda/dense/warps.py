"""A warp's matrix products, in blocks of 16 by 16. The left operand gives their rows, and the right their columns."""

import tilelang.language as T
from tilelang.language.meta import inline

from ....pieces.sizes import WARP
from ....pieces.types import Buffer, Expr, Index
from .memory import as_tf32

_INSTRUCTIONS = {"float16": ("m16n8k16", "fp16"), "bfloat16": ("m16n8k16", "bf16"), "float32": ("m16n8k8", "tf32")}


def element_at(row: Index, depth: Index, pitch: int, transposed: bool) -> Index:
    return depth * pitch + row if transposed else row * pitch + depth


class Fragments:
    """`count` pieces of an operand in registers, each of 16 rows and 32 bytes of depth."""

    def __init__(self, dtype: str, count: int, is_left: bool, pitch: int, transposed: bool = False) -> None:
        self.dtype, self.is_left, self.pitch, self.transposed = dtype, is_left, pitch, transposed
        self.size = 4 if dtype == "float32" else 8
        self.depth = 2 * self.size
        self.values = T.alloc_local((count * self.size,), dtype)

    def _quarter(self, index: Index) -> tuple[Index, Index]:
        """The first row and depth of one of a piece's four registers."""
        down, deep = (index % 2, index // 2) if self.is_left else (index // 2, index % 2)
        return down * 8, deep * self.size

    def at(self, row: Index, depth: Index) -> Index:
        return element_at(row, depth, self.pitch, self.transposed)

    def lane_start(self, lane: Expr) -> Index:
        """What a lane adds to the address of a piece."""
        if self.dtype == "float32":
            return self.at(lane // 4, lane % 4)
        return self.at(*self._quarter(lane // 8)) + lane % 8 * self.pitch

    @inline
    def load(self, slot: Index, shared: Buffer, start: Index) -> None:
        if self.dtype == "float32":
            for index in T.unroll(4):  # tensor cores would truncate, which biases every sum
                element = shared[start + self.at(*self._quarter(index))]
                self.values[slot * 4 + index] = as_tf32(element)
        else:
            T.ptx_ldmatrix(
                T.bool(self.transposed),
                4,
                T.access_ptr(shared[start], "r", 8),
                T.access_ptr(self.values[slot * 8], "w", 8),
            )

    @inline
    def clear_from(self, slot: Index, depth: Expr, lane: Expr) -> None:
        """Makes a piece of 16-bit floats zero from this depth on."""
        for index in T.unroll(8):
            stays = self._quarter(index // 2)[1] + lane % 4 * 2 + index % 2 < depth
            self.values[slot * 8 + index] = T.Select(stays, self.values[slot * 8 + index], T.cast(0, self.dtype))


class Accumulators:
    """`count` blocks of float32 sums. A lane has 8 elements of each, at the rows and columns that `mma` fixes."""

    def __init__(self, count: int, thread: Expr) -> None:
        self.count, self.lane = count, thread % WARP
        self.values = T.alloc_local((count * 8,), "float32")

    def row(self, element: Index) -> Index:
        return self.lane // 4 + element // 2 % 2 * 8

    def column(self, element: Index) -> Index:
        return self.lane % 4 * 2 + element // 4 * 8 + element % 2

    @inline
    def multiply(self, block: Index, left: Fragments, left_slot: Index, right: Fragments, right_slot: Index) -> None:
        """Adds the product of two pieces to a block. One instruction gives 8 of its columns."""
        shape, kind = _INSTRUCTIONS[left.dtype]
        for half in T.unroll(2):
            T.ptx_mma(
                *("float32", shape, "row", "col", kind, kind, "fp32"),
                *(left.values.data, left_slot * left.size),
                *(right.values.data, right_slot * right.size + half * (right.size // 2)),
                *(self.values.data, block * 8 + half * 4),
                T.bool(False),
            )
