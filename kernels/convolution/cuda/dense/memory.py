"""Moves between global memory, shared memory and registers."""

import math
from collections.abc import Callable
from typing import TypeAlias

import tilelang.language as T

from ....pieces.buffers import alias
from ....pieces.signatures import ABSENT
from ....pieces.types import Buffer, Expr, Index

Values: TypeAlias = Callable[[Expr], Expr]
"""Gives each of a vector's elements, by its index."""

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


def as_tf32(value: Expr) -> Expr:
    return T.call_pure_extern("float32", "convolution_tf32", value)


def half_or_zero(inside: Expr, element: Expr) -> Expr:
    """In a word of its own. From plain C, nvcc either branches or packs halves in pairs, and so waits for each load."""
    return T.call_extern("uint32", "convolution_load_half", T.access_ptr(element, "r"), inside)


def as_half(word: Expr, dtype: str) -> Expr:
    return T.reinterpret(T.cast(word, "uint16"), dtype)


def flat(*tensors: Buffer) -> list[Buffer]:
    """Each as the run of its elements in memory, whatever its layout."""
    return [each if each is ABSENT else alias(each, (math.prod(map(int, each.shape)),), each.dtype) for each in tensors]


@T.macro
def kept(index: Index, dtype: str = "int32") -> Expr:
    """In a register of that width, so that TileLang neither narrows it nor expands it at each use."""
    register = T.alloc_local((1,), dtype)
    register[0] = T.cast(index, dtype)
    return register[0]


def divide(index: Index, size: int, dtype: str = "int32") -> tuple[Expr, Expr]:
    """`divmod` of an index that is not negative. Left to TileLang, it grows into long expressions that test signs."""
    index = kept(index, dtype)
    quotient = kept(T.truncdiv(index, size), dtype)
    return quotient, index - quotient * size


def within(index: Expr, size: int) -> Expr:
    return T.And(index >= 0, index < size)


def or_zero(inside: Expr, element: Expr) -> Expr:
    return T.if_then_else(inside, element, T.cast(0, element.dtype))


@T.macro
def start_copy(shared: Buffer, target: Index, tensor: Buffer, source: Index, count: int, inside: Expr) -> None:
    """Copies 4, 8 or 16 bytes in the background, or zeros if not `inside`."""
    T.ptx_cp_async(T.access_ptr(shared[target], "w", count), T.access_ptr(tensor[source], "r", count), count, inside)


def elements(registers: Buffer, first: Index = 0) -> Values:
    return lambda index: registers[first + index]


@T.macro
def store(buffer: Buffer, vector: Index, count: int, value: Values) -> None:
    """Rounds `count` values, and writes them at once to the buffer's `vector`th run of that length."""
    rounded = T.alloc_local((count,), buffer.dtype)
    for index in T.unroll(count):
        rounded[index] = T.cast(value(index), buffer.dtype)
    for index in T.vectorized(count):
        buffer[vector * count + index] = rounded[index]


@T.macro
def load(buffer: Buffer, vector: Index, count: int) -> Buffer:
    """The buffer's `vector`th run of `count` elements, in registers, 16 bytes at a time."""
    values = T.alloc_local((count,), buffer.dtype)
    for part in tuple(range(0, count, 128 // buffer.dtype.bits)):
        for index in T.vectorized(min(count, 128 // buffer.dtype.bits)):
            values[part + index] = buffer[vector * count + part + index]
    return values
