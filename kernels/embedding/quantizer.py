"""Fake quantization of one row, rounded step by step as PyTorch's kernels do on each device.

A last-place difference would move a value at a tie by a whole level. The steps are C, which TileLang cannot reorder.
"""

import tilelang.language as T
from tilelang.language.meta import inline

from ..pieces.types import Buffer, Expr
from .problem import Problem

SOURCE = """
#ifndef EMBEDDING_QUANTIZER
#include <math.h>
#ifdef __CUDACC__
#define EMBEDDING_QUANTIZER static __device__ __forceinline__
#else
#define EMBEDDING_QUANTIZER static inline
#endif
extern "C" {
EMBEDDING_QUANTIZER float embedding_scale(float low, float high, float top, float eps) {
#ifdef __CUDACC__
  float step = (high - low) * (1.0f / top);  // there, PyTorch divides by a number through its reciprocal
#else
  float step = (high - low) / top;
#endif
  return step > eps ? step : 1.0f;
}
EMBEDDING_QUANTIZER float embedding_zero_point(float low, float high, float scale) {
  return high != high ? high : -low / scale;
}
EMBEDDING_QUANTIZER float embedding_level(float value, float inverse, float zero_point) {
#if defined(__CUDACC__) || defined(__FP_FAST_FMAF)
  return rintf(fmaf(value, inverse, zero_point));
#else
  return rintf(value * inverse + zero_point);
#endif
}
EMBEDDING_QUANTIZER float embedding_value(float level, float top, float scale, float zero_point) {
  level = level > 0.0f ? level : 0.0f;
  level = level < top ? level : top;
  return (float)(((double)level - zero_point) * scale);
}
}
#endif
"""
_LARGEST = 2**31 - 1


def _call(name: str, *arguments: Expr) -> Expr:
    return T.call_pure_extern("float32", f"embedding_{name}", *arguments)


def _flip(bits: Expr) -> Expr:
    """Between a float's bits and an integer of the same order, in which a NaN is an extreme and so is not lost."""
    return bits ^ ((bits >> 31) & _LARGEST)


class Quantizer:
    """Registers for the scale and zero point of one row. In an op that does not quantize, it passes values through."""

    def __init__(self, problem: Problem, scales: Buffer, zero_points: Buffer, eps: Expr) -> None:
        self.active, self.observes = problem.quantizes, problem.observes
        self.scales, self.zero_points, self.eps = scales, zero_points, eps
        if self.active:
            self.top = T.float32(problem.quant_max)
            self.low, self.high = (T.alloc_local((1,), "int32") for _ in range(2))
            self.scale, self.inverse, self.zero_point = (T.alloc_local((1,), "float32") for _ in range(3))

    @inline
    def reset_range(self) -> None:
        self.low[0] = _LARGEST
        self.high[0] = -_LARGEST

    @inline
    def observe(self, value: Expr) -> None:
        key = _flip(T.reinterpret(value, "int32"))
        self.low[0] = T.min(self.low[0], key)
        self.high[0] = T.max(self.high[0], key)

    @inline
    def set_qparams(self, row: Expr) -> None:
        """From the range that was observed, or else from what is stored for the row."""
        if self.observes:
            low = T.reinterpret(_flip(self.low[0]), "float32")
            high = T.reinterpret(_flip(self.high[0]), "float32")
            self.scale[0] = _call("scale", low, high, self.top, self.eps)
            self.zero_point[0] = _call("zero_point", low, high, self.scale[0])
        else:
            self.scale[0] = self.scales[row]
            self.zero_point[0] = self.zero_points[row]
        self.inverse[0] = 1 / self.scale[0]

    def _level(self, value: Expr) -> Expr:
        return _call("level", value, self.inverse[0], self.zero_point[0])

    def apply(self, value: Expr) -> Expr:
        return _call("value", self._level(value), self.top, self.scale[0], self.zero_point[0]) if self.active else value

    def clamps(self, value: Expr) -> Expr:
        """Whether the value lies outside the levels, and so has no gradient."""
        return T.Not(T.And(self._level(value) >= 0, self._level(value) <= self.top))
