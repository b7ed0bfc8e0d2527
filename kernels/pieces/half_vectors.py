"""Converts `HALF_VECTOR` float16 values with the F16C instructions of x86. g++ does not vectorise such conversions.

Use it only where `sizes.converts_halves()`, and import `SOURCE` in the kernel.
"""

import tilelang.language as T

from .sizes import HALF_VECTOR
from .types import Expr

# In assembly, since the header of intrinsics would take longer to read than the kernel to compile.
SOURCE = r"""
#ifndef HALF_VECTORS
#define HALF_VECTORS
#ifdef __AVX512F__
#define HALVES_AT_ONCE 16
#else
#define HALVES_AT_ONCE 8
#endif
typedef float NativeFloats __attribute__((vector_size(4 * HALVES_AT_ONCE), aligned(4), may_alias));
typedef short NativeHalves __attribute__((vector_size(2 * HALVES_AT_ONCE), aligned(2), may_alias));
extern "C" inline __attribute__((always_inline)) float16 widen_halves(uint16_t16 halves) {
  float16 floats;
  for (int at = 0; at < 16; at += HALVES_AT_ONCE)
    __asm__("vcvtph2ps %1, %0" : "=x"(*(NativeFloats*)&floats.data[at]) : "x"(*(NativeHalves*)&halves.data[at]));
  return floats;
}
extern "C" inline __attribute__((always_inline)) uint16_t16 narrow_floats(float16 floats) {
  uint16_t16 halves;
  for (int at = 0; at < 16; at += HALVES_AT_ONCE)
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(*(NativeHalves*)&halves.data[at]) : "x"(*(NativeFloats*)&floats.data[at]));
  return halves;
}
#endif
"""


def widen_vector(halves: Expr) -> Expr:
    return T.call_pure_extern(f"float32x{HALF_VECTOR}", "widen_halves", halves)


def narrow_vector(floats: Expr) -> Expr:
    """Rounds to nearest, ties to even."""
    return T.call_pure_extern(f"uint16x{HALF_VECTOR}", "narrow_floats", floats)
