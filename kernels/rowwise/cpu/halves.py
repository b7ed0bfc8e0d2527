"""pieces/halves.py, with float16's conversions in C.

A kernel here converts in each of its passes, and TileLang takes half a second to simplify each one that it can see.
"""

import tilelang.language as T

from ...pieces import halves
from ...pieces.types import Expr

SOURCE = r"""
#ifndef ROWWISE_HALVES
#define ROWWISE_HALVES
ROWWISE float rowwise_float(int32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
ROWWISE int32_t rowwise_bits(float value) { int32_t bits; memcpy(&bits, &value, 4); return bits; }
ROWWISE float rowwise_widen(uint16_t stored) {
  int32_t magnitude = (stored & 0x7FFF) << 13;
  int32_t normal = magnitude + (magnitude >= 31 << 23 ? 224 << 23 : 112 << 23);
  int32_t subnormal = rowwise_bits(rowwise_float(magnitude + (113 << 23)) - rowwise_float(113 << 23));
  return rowwise_float((magnitude < 1 << 23 ? subnormal : normal) | uint32_t(stored & 0x8000) << 16);
}
ROWWISE uint16_t rowwise_narrow(float value) {
  int32_t bits = rowwise_bits(value), magnitude = bits & 0x7FFFFFFF;
  int32_t finite = magnitude < 143 << 23 ? magnitude : 143 << 23;
  int32_t normal = (finite - (112 << 23) + 0xFFF + (finite >> 13 & 1)) >> 13;
  int32_t subnormal = rowwise_bits(rowwise_float(finite) + 0.5f) - (126 << 23);
  return (magnitude > 0x7F800000 ? 0x7E00 : magnitude < 113 << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}
#endif
"""


def widen(stored: Expr, dtype: str) -> Expr:
    return T.call_pure_extern("float32", "rowwise_widen", stored) if dtype == "float16" else halves.widen(stored, dtype)


def narrow(value: Expr, dtype: str) -> Expr:
    if dtype == "float16":
        return T.call_pure_extern("uint16", "rowwise_narrow", value)
    return halves.narrow(T.bind(value), dtype)
