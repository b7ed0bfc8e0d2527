"""Vectors of 16 floats that stay in registers. g++ vectorises a loop over an array of sums, but leaves it in memory."""

import tilelang.language as T

from ...pieces.types import Buffer, Expr, Index
from .bands import VECTOR

_DTYPE = f"float32x{VECTOR}"
# TileLang's own type is an array with loops. This one has the same operators, on the machine's vectors.
SOURCE = """
#ifndef CONVOLUTION_VECTORS
#define CONVOLUTION_VECTORS
#if defined(__AVX512F__)
#define NATIVE_FLOATS 16
#elif defined(__AVX__)
#define NATIVE_FLOATS 8
#else
#define NATIVE_FLOATS 4
#endif
#define EACH_PART(value) vec_type r; for (int i = 0; i < 16 / NATIVE_FLOATS; i++) r.parts[i] = value; return r
template <> struct vec_type<float, 16> {
  typedef float Part __attribute__((vector_size(4 * NATIVE_FLOATS), aligned(4)));
  Part parts[16 / NATIVE_FLOATS];
  vec_type() = default;
  explicit vec_type(float value) { for (Part& part : parts) part = value - Part{}; }
  vec_type operator+(const vec_type& other) const { EACH_PART(parts[i] + other.parts[i]); }
  vec_type operator*(const vec_type& other) const { EACH_PART(parts[i] * other.parts[i]); }
};
extern "C" {
static inline float16 vector_at(float* first) { return *(float16*)first; }
static inline int32_t read_ahead(int32_t passed, int64_t address, int32_t bytes) {
  for (int32_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char*)address + line, 0, 2);
  return passed;
}
}
#endif
"""


def spread(value: Expr) -> Expr:
    return T.Broadcast(value, VECTOR)


def vector_at(element: Expr) -> Expr:
    """The vector that starts at an element of a local buffer. TileLang itself loads only aligned ones."""
    return T.call_pure_extern(_DTYPE, "vector_at", T.address_of(element))


def lanes_at(start: Index) -> Expr:
    """The index of an aligned vector."""
    return T.Ramp(start, 1, VECTOR)


@T.macro
def _zero_vector() -> Buffer:
    register = T.alloc_local((1,), _DTYPE)
    register[0] = spread(T.float32(0))
    return register


def zero_vectors(rows: int, columns: int) -> list[tuple[int, int, Buffer]]:
    """A tile of registers, each with its row and column."""
    return [(row, column, _zero_vector()) for row in range(rows) for column in range(columns)]
