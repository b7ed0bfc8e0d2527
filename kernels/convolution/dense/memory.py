"""Moves between global memory, shared memory and registers."""

from collections.abc import Callable, Mapping
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ...pieces.program import Buffers, alias, program

SOURCE = """
#ifndef CONVOLUTION_INSTRUCTIONS
#define CONVOLUTION_INSTRUCTIONS
static __device__ __forceinline__ float convolution_tf32(float value) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return __uint_as_float(rounded);
}
static __device__ __forceinline__ unsigned convolution_load_half(const void* address, bool inside) {
  unsigned word = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
               : "+r"(word) : "l"(address), "r"((int)inside));
  return word;
}
#endif
"""


def as_tf32(value: Any) -> Any:
    return T.call_pure_extern("float32", "convolution_tf32", value)


def half_or_zero(inside: Any, element: Any) -> Any:
    """In a word of its own. From plain C, nvcc either branches or packs halves in pairs, and so waits for each load."""
    return T.call_extern("uint32", "convolution_load_half", T.access_ptr(element, "r"), inside)


def flat_program(tensors: Mapping[str, TensorSpec], body: Callable[[Buffers], None]) -> Any:
    """`body` gets each tensor as the run of its elements in memory."""

    def run(buffers: Buffers) -> None:
        body({name: alias(buffers[name], (spec.numel,), spec.dtype) for name, spec in tensors.items()})

    return program(tensors, (), run)


@T.macro
def kept(index: Any, dtype: str = "int32") -> Any:
    """In a register of that width, so that TileLang neither narrows it nor expands it at each use."""
    register = T.alloc_local((1,), dtype)
    register[0] = T.cast(index, dtype)
    return register[0]


def divide(index: Any, size: int, dtype: str = "int32") -> tuple[Any, Any]:
    """`divmod` of an index that is not negative. Left to TileLang, it grows into long expressions that test signs."""
    index = kept(index, dtype)
    quotient = kept(T.truncdiv(index, size), dtype)
    return quotient, index - quotient * size


def within(index: Any, size: Any) -> Any:
    return T.And(index >= 0, index < size)


def or_zero(inside: Any, element: Any) -> Any:
    return T.if_then_else(inside, element, T.cast(0, element.dtype))


@T.macro
def start_copy(shared: Any, target: Any, tensor: Any, source: Any, count: int, inside: Any) -> None:
    """Copies 4, 8 or 16 bytes in the background, or zeros if not `inside`."""
    T.ptx_cp_async(T.access_ptr(shared[target], "w", count), T.access_ptr(tensor[source], "r", count), count, inside)


@T.macro
def store(buffer: Any, vector: Any, count: int, value: Callable[[Any], Any]) -> None:
    """Rounds `count` values, and writes them at once to the buffer's `vector`th run of that length."""
    rounded = T.alloc_local((count,), buffer.dtype)
    for index in T.unroll(count):
        rounded[index] = T.cast(value(index), buffer.dtype)
    for index in T.vectorized(count):
        buffer[vector * count + index] = rounded[index]


@T.macro
def load(buffer: Any, vector: Any, count: int) -> Any:
    values = T.alloc_local((count,), buffer.dtype)
    for part in tuple(range(0, count, 128 // buffer.dtype.bits)):
        for index in T.vectorized(min(count, 128 // buffer.dtype.bits)):
            values[part + index] = buffer[vector * count + part + index]
    return values
