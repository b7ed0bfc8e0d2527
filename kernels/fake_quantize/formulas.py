"""One element's arithmetic. It rounds as PyTorch's kernel for the same op does on the same kind of device.

A *level* is an element on the quantized scale, rounded but not yet clamped.
"""

from collections.abc import Sequence

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.buffers import opaque
from ..pieces.halves import widen
from ..pieces.types import Buffer, Expr, Index
from .problem import Problem

Parameters = Sequence[Expr]
"""A channel's scale, its zero point, and the scale's reciprocal: last, since nvcc moves no load across a division."""

# In C, since TileLang would reassociate it. Kernels are compiled in batches, hence the guard.
HELPERS = """
#ifndef FAKE_QUANTIZE_HELPERS
#define FAKE_QUANTIZE_HELPERS
#ifdef __CUDACC__
#define FQ static __device__ __forceinline__ float
#else
#include <math.h>
#define FQ static inline __attribute__((always_inline)) float
#endif
extern "C" {
FQ fq_reciprocal(float scale) { return 1.0f / scale; }
FQ fq_round(float value) { return rintf(value); }
FQ fq_truncate(float value) { return truncf(value); }
// Clamping sends NaN to the low end.
#ifdef __CUDACC__
FQ fq_bound(int bound) { return bound; }
FQ fq_clamp(float level, float low, float high) { return fminf(fmaxf(level, low), high); }
#else
FQ fq_bound(int bound) {  // given constants, g++ would make branches of a clamp, and then masks of the branches
  volatile float hidden = bound;
  return hidden;
}
FQ fq_clamp(float level, float low, float high) {
  level = level > low ? level : low;
  return level < high ? level : high;
}
#endif
FQ fq_round_then_shift(float x, float inverse, float zero) { return rintf(x * inverse) + zero; }
FQ fq_shift_then_round(float x, float inverse, float zero) {  // adding 0 turns -0 into 0, as an integer would
#if defined(__CUDACC__) || defined(__FP_FAST_FMAF)
  return rintf(fmaf(x, inverse, zero)) + 0.0f;
#else
  return rintf(x * inverse + zero) + 0.0f;
#endif
}
// Where PyTorch takes a level through an int64, one that does not fit can come out with the other sign.
FQ fq_saturated_then_shifted(float level, float zero) {
  float direction = (zero > 0.0f) - (zero < 0.0f);
  level = fmaxf(level, -0x1p63f);
  return level * direction >= 0x1p63f ? -level : level;
}
FQ fq_through_int64(float level) {
#ifdef __x86_64__
  return level < 0x1p63f ? level : -0x1p63f;
#else
  return level;
#endif
}
FQ fq_value(float clamped, float zero, float scale) { return (clamped - zero) * scale; }
FQ fq_wide_value(float clamped, float zero, float scale) { return ((double)clamped - zero) * scale; }
FQ fq_slope(float x, float level, float clamped, float scale, float zero, float inverse) {
  return level == clamped ? ((clamped - zero) * scale - x) * inverse : clamped - zero;
}
}
#undef FQ
#endif
"""


def _call(helper: str, *arguments: Expr) -> Expr:
    return T.call_pure_extern("float32", f"fq_{helper}", *arguments)


class Formulas:
    """`scale` and `zero_point` are the kernel's parameters: tensors, or numbers."""

    def __init__(self, problem: Problem, scale: "Buffer | Expr", zero_point: "Buffer | Expr", on_cpu: bool) -> None:
        self.problem, self.scales, self.zero_points, self.on_cpu = problem, scale, zero_point, on_cpu
        self.per_channel = problem.per_channel
        self.bounds = [opaque(_call("bound", T.int32(problem.workload[name]))) for name in ("quant_min", "quant_max")]

    @property
    def float_zero_point(self) -> bool:
        """Whether the zero point keeps its fraction."""
        return self.per_channel and not self.problem.learnable and self.problem.zero_point.dtype != "int32"

    def _read(self, tensor: Buffer, spec: TensorSpec, channel: Index) -> Expr:
        stored = tensor[(channel,) * len(tensor.shape)]  # one with several dimensions has a single element
        return widen(stored, spec.dtype) if self.on_cpu and spec.itemsize == 2 else T.cast(stored, "float32")

    def zero_point(self, channel: Index) -> Expr:
        problem = self.problem
        given = self.zero_points if problem.takes_numbers else self._read(self.zero_points, problem.zero_point, channel)
        if not problem.learnable:
            return given if self.per_channel else _call("truncate", given)
        if problem.forward or self.per_channel:
            return self.clamp(_call("round", given))
        return _call("truncate", self.clamp(given + 0.5))  # PyTorch's, although its forward pass rounds to even

    def parameters(self, channel: Index) -> Parameters:
        scale = self.scales if self.problem.takes_numbers else self._read(self.scales, self.problem.scale, channel)
        return scale, self.zero_point(channel), _call("reciprocal", scale)

    def level(self, x: Expr, parameters: Parameters) -> Expr:
        _, zero, inverse = parameters
        shifts_first = self.float_zero_point or (self.on_cpu and self.problem.reduces)
        level = _call("shift_then_round" if shifts_first else "round_then_shift", x, inverse, zero)
        if self.on_cpu:
            return _call("through_int64", level) if self.per_channel or self.problem.reduces else level
        adds_integers = self.per_channel and self.problem.forward and not self.float_zero_point
        return _call("saturated_then_shifted", level, zero) if adds_integers else level

    def clamp(self, level: Expr) -> Expr:
        return _call("clamp", level, *self.bounds)

    def value(self, clamped: Expr, parameters: Parameters) -> Expr:
        scale, zero, _ = parameters
        return _call("wide_value" if self.on_cpu and self.float_zero_point else "value", clamped, zero, scale)

    def terms(self, x: Expr, gradient: Expr, level: Expr, clamped: Expr, parameters: Parameters) -> tuple[Expr, Expr]:
        """What an element adds to the gradients of its channel's scale and zero point."""
        slope = _call("slope", x, level, clamped, *parameters)
        return gradient * slope, T.Select(level == clamped, T.float32(0), -gradient * parameters[0])


def gated(gradient: Expr, inside: Expr) -> Expr:
    """A product, as in PyTorch: a gradient that is NaN or infinite shows even where the element was clamped."""
    return gradient * T.Select(inside, T.float32(1), T.float32(0))
