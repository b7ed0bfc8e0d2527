"""Vectors of floats in CUDA registers, loaded and stored up to 16 bytes at a time."""

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from .buffers import alias
from .types import Buffer, Expr, Index


class Vectors:
    """A tensor seen as a run of vectors of `width` elements."""

    def __init__(self, buffer: Buffer, spec: TensorSpec, width: int) -> None:
        self.dtype, self.width = spec.dtype, width
        count = spec.numel // width
        # Two 16-bit elements travel as one word; held apart, each would take a register.
        self.paired = spec.itemsize == 2 and width > 1
        self.word, self.words = ("uint32", width // 2) if self.paired else (spec.dtype, width)
        self.as_words = alias(buffer, (count, self.words), self.word)
        self.as_elements = alias(buffer, (count, width), spec.dtype)

    def registers(self, count: int) -> Buffer:
        return T.alloc_local((count, self.words), self.word)

    @inline
    def load(self, registers: Buffer, row: Index, vector: Index) -> None:
        for word in T.vectorized(self.words):
            registers[row, word] = self.as_words[vector, word]

    def element(self, registers: Buffer, row: Index, lane: Index) -> Expr:
        """One element of a loaded vector, as float32."""
        if not self.paired:
            return T.cast(registers[row, lane], "float32")
        word = registers[row, lane // 2]
        if self.dtype == "bfloat16":
            return T.reinterpret(T.Select(lane % 2 == 0, word << 16, word & T.uint32(0xFFFF0000)), "float32")
        half = T.cast(T.Select(lane % 2 == 0, word, word >> 16), "uint16")
        return T.cast(T.reinterpret(half, "float16"), "float32")

    @inline
    def store(self, vector: Index, floats: Buffer) -> None:
        rounded = T.alloc_local((self.width,), self.dtype)
        for lane in T.vectorized(self.width):
            rounded[lane] = T.cast(floats[lane], self.dtype)
        for lane in T.vectorized(self.width):
            self.as_elements[vector, lane] = rounded[lane]
