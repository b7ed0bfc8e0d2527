"""Reads and writes rows on a CPU as float32, whatever their dtype, and prefetches those that come next."""

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import alias
from ...pieces.halves import narrow, widen
from ...pieces.types import Buffer, Expr
from ..lookups import Lookups, wide
from ..problem import Problem
from ..quantizer import SOURCE as QUANTIZER_SOURCE
from ..quantizer import Quantizer

# TileLang keeps a grid on one thread if it passes a pointer or makes a call with an effect. So the table's address
# is an integer, and the prefetch hands back a value that is needed.
_PREFETCH = """
#ifndef EMBEDDING_PREFETCH
#define EMBEDDING_PREFETCH
extern "C" {
static inline int32_t embedding_prefetch(int32_t passed, int64_t address, int32_t bytes) {
  // Into L2, which can have more misses outstanding than L1.
  for (int32_t line = 0; line < bytes; line += 64) __builtin_prefetch((const void*)(address + line), 0, 2);
  if (bytes % 64) __builtin_prefetch((const void*)(address + bytes - 1), 0, 2);
  return passed;
}
}
#endif
"""
_MOST_PREFETCHED_BYTES = 1024  # further along a row, the hardware has seen the pattern
SOURCE = QUANTIZER_SOURCE + _PREFETCH


def load(buffer: Buffer, row: Expr, column: Expr, dtype: str) -> Expr:
    return widen(buffer[wide(row), wide(column)], dtype)


@T.macro
def store(buffer: Buffer, index: tuple[Expr, ...], value: Expr, dtype: str) -> None:
    buffer[tuple(map(wide, index))] = narrow(value, dtype)


class Prefetcher:
    """Starts to load a row of `buffer` before it is needed. The hardware cannot guess which row comes next."""

    def __init__(self, buffer: Buffer, row_stride: int, problem: Problem, ahead: int) -> None:
        self.ahead, self.stride = ahead, row_stride * problem.itemsize
        self.size = min(problem.dim * problem.itemsize, _MOST_PREFETCHED_BYTES)
        if ahead:
            self.address = T.alloc_local((1,), "int64")
            self._locate(buffer)

    @inline
    def _locate(self, buffer: Buffer) -> None:
        self.address[0] = T.reinterpret(buffer.data, "int64")

    def fetch(self, row: Expr, passing: Expr) -> Expr:
        """Evaluates to `passing`, which the caller must use, or the prefetch is dropped."""
        if not self.ahead:
            return passing
        address = self.address[0] + wide(row) * self.stride
        return T.call_pure_extern("int32", "embedding_prefetch", passing, address, self.size)


class Table:
    """The embedding table, with any strides. `table[row, column]` is a float32."""

    def __init__(self, weight: Buffer, problem: Problem, ahead: int) -> None:
        self.dim, self.dtype, self.strides = problem.dim, problem.dtype, problem.table.element_strides
        self.elements = alias(weight, (2**62,), weight.dtype)  # a size that keeps every index in 64 bits
        self.prefetcher = Prefetcher(weight, self.strides[0], problem, ahead if self.strides[1] == 1 else 0)

    def __getitem__(self, index: tuple[Expr, Expr]) -> Expr:
        return widen(self.stored(*index), self.dtype)

    def stored(self, row: Expr, column: Expr) -> Expr:
        """An element as it lies in memory, for a plain copy."""
        return self.elements[wide(row) * self.strides[0] + wide(column) * self.strides[1]]

    def look_up(self, lookups: Lookups, position: Expr) -> Expr:
        """The row of this lookup. The one that is `ahead` lookups later is prefetched."""
        later = T.min(position + self.prefetcher.ahead, lookups.count - 1)
        return self.prefetcher.fetch(lookups.row(later), passing=lookups.row(position))

    @inline
    def calibrate(self, quantizer: Quantizer, row: Expr) -> None:
        """Give the quantizer this row's scale and zero point."""
        if quantizer.observes:
            quantizer.reset_range()
            for column in T.serial(self.dim):
                quantizer.observe(self[row, column])
        if quantizer.active:
            quantizer.set_qparams(row)


@T.macro
def check_indices(lookups: Lookups, count: Expr, bad_index: Buffer) -> None:
    """Of the first `count` lookups, in a loop of its own: a grid whose tasks all store to one flag stays serial."""
    bad = T.alloc_var("int32", init=0)
    for position in T.serial(count):
        bad |= T.cast(T.Not(lookups.is_row(lookups.input[position])), "int32")
    bad_index[0] = bad
