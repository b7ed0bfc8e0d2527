"""Rows on a CPU. Loops over their columns are left to the C++ compiler to vectorise."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import alias
from . import quantizer
from .lookups import Lookups, wide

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
FLAG = TensorSpec((1,), "int32")


def cpu_program(lookups: Lookups, body: Callable[[], None], **others: TensorSpec) -> Any:
    @T.macro
    def with_helpers() -> None:
        with T.attr(0, "pragma_import_c", quantizer.SOURCE + _PREFETCH):
            body()

    return lookups.program(with_helpers, others, as_stored)


@T.macro
def each(count: Any, task: Callable[[Any], None]) -> None:
    for index in T.serial(count):
        task(index)


@T.macro
def shared_out(count: Any, elements: Any, grain: int, task: Callable[[Any], None]) -> None:
    """On all threads if the tasks touch `grain` elements or more in all. One kernel serves any number of lookups."""
    if elements >= grain:
        with T.Kernel(count) as index:
            # Otherwise TileLang hoists the local buffers above a serial step, and then keeps to one thread.
            T.sblock_attr({"lexical_alloc_scope": 1})
            task(index)
    else:
        each(count, task)


class Rows:
    """Reads and writes the float tensors, of any dtype, as float32."""

    def __init__(self, lookups: Lookups, ahead: int = 0) -> None:
        self.lookups, self.problem, self.buffers, self.ahead = lookups, lookups.problem, lookups.buffers, ahead
        self.strides: tuple[int, ...] = (self.problem.dim, 1)
        if weight := self.problem.tensors.get("weight"):
            self.strides = weight.element_strides
            self.table = alias(self.buffers["weight"], (2**62,), as_stored(weight).dtype)
            self.ahead = ahead if self.strides[1] == 1 else 0
        if self.ahead:
            self.address = T.alloc_local((1,), "int64")
            self._locate()

    @inline
    def _locate(self) -> None:
        self.address[0] = T.reinterpret(
            self.buffers["weight" if "weight" in self.buffers else "grad_out"].data, "int64"
        )

    def as_float(self, stored: Any) -> Any:
        return widen(stored, self.problem.dtype)

    def weight(self, row: Any, column: Any) -> Any:
        return self.as_float(self.table[wide(row) * self.strides[0] + wide(column) * self.strides[1]])

    def gradient(self, bag: Any, column: Any) -> Any:
        return self.as_float(self.buffers["grad_out"][wide(bag), wide(column)])

    def prefetching(self, later: Any, passed: Any) -> Any:
        """`passed`. Asking for it starts to load a later row of the table, or of `grad_out` in an op without one."""
        if not self.ahead:
            return passed
        address = self.address[0] + wide(later) * (self.strides[0] * self.problem.itemsize)
        size = min(self.problem.dim * self.problem.itemsize, _MOST_PREFETCHED_BYTES)
        return T.call_pure_extern("int32", "embedding_prefetch", passed, address, size)

    def row(self, position: Any) -> Any:
        later = T.min(position + self.ahead, self.lookups.count - 1)
        return self.prefetching(self.lookups.row(later), self.lookups.row(position))

    @inline
    def prepare(self, levels: quantizer.Quantizer, row: Any) -> None:
        if self.problem.observes:
            levels.forget()
            for column in T.serial(self.problem.dim):
                levels.observe(self.weight(row, column))
        if levels.active:
            levels.settle(row)

    @inline
    def store(self, name: str, index: tuple[Any, ...], value: Any) -> None:
        exact = value
        self.buffers[name][tuple(map(wide, index))] = narrow(exact, self.problem.dtype)


@T.macro
def check_indices(lookups: Lookups, count: Any) -> None:
    bad = T.alloc_var("int32", init=0)
    for position in T.serial(count):
        bad |= T.cast(T.Not(lookups.is_row(lookups.buffers["input"][position])), "int32")
    lookups.buffers["bad_index"][0] = bad
