"""The C functions of the kernels, for both back ends. `SOURCE` is imported by each."""

import tilelang.language as T

from ..pieces.types import Expr

SOURCE = r"""
#ifndef ROWWISE_MATH
#define ROWWISE_MATH
#ifdef __CUDACC__
#undef NDEBUG
#include <assert.h>
#define ROWWISE static __device__ __forceinline__
ROWWISE float rowwise_exp(float x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
ROWWISE float rowwise_max(float so_far, float x) { return fmaxf(so_far, x); }
ROWWISE float rowwise_rsqrt(float x) { return rsqrtf(x); }
ROWWISE float rowwise_as_float16(float x) { return float(half_t(x)); }
ROWWISE float rowwise_as_bfloat16(float x) { return float(bfloat16_t(x)); }
ROWWISE int rowwise_sign(int count) { return unsigned(count) >> 31; }
ROWWISE void rowwise_bad_target() { assert(!"a target of cross_entropy is out of range"); }
// In a loop, nvcc may split a plain store of 16 bytes into four.
ROWWISE void rowwise_store(void* place, const void* value) {
  uint4 v = *(const uint4*)value;
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
// Keeps the compiler from moving a load across it.
ROWWISE void rowwise_fence() { asm volatile("" ::: "memory"); }
// Stores to the same place in the shared memory of another block of the cluster.
ROWWISE void rowwise_send(float* place, int rank, float value) {
#if __CUDA_ARCH__ >= 900
  *(float*)__cluster_map_shared_rank(place, rank) = value;
#endif
}
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define ROWWISE extern "C" inline __attribute__((always_inline))
// exp(x) = 2^n exp(r), for x of at most 0. It has no call and no branch, so a loop over it is vectorised.
ROWWISE float rowwise_exp(float x) {
  float shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f, scale;
  float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  float p = 0.49999231f + r * (0.16667114f + r * (0.041890115f + r * 0.0083125250f));
  uint32_t bits;
  memcpy(&bits, &shifted, 4);
  bits = (bits << 23) + 0x3F800000;
  memcpy(&scale, &bits, 4);
  return x < -87.3f ? 0.0f : (1.0f + r * (1.0f + r * p)) * scale;
}
ROWWISE float rowwise_max(float so_far, float x) { return x > so_far ? x : so_far; }
ROWWISE float rowwise_rsqrt(float x) { return 1.0f / sqrtf(x); }
#endif
ROWWISE float rowwise_log(float x) { return logf(x); }
ROWWISE float rowwise_lowest() { return -3.40282347e38f; }
ROWWISE float rowwise_minus(float a, float b) { return a - b; }
#endif
"""


def _call(name: str, *arguments: Expr) -> Expr:
    return T.call_pure_extern("float32", f"rowwise_{name}", *arguments)


def exp(x: Expr) -> Expr:
    """For `x` of at most 0. A result that would be subnormal is 0."""
    return _call("exp", x)


def log(x: Expr) -> Expr:
    return _call("log", x)


def rsqrt(x: Expr) -> Expr:
    return _call("rsqrt", x)


def greater(so_far: Expr, x: Expr) -> Expr:
    """It passes over NaN, which then shows in the sum of exponentials."""
    return _call("max", so_far, x)


def lowest() -> Expr:
    """Where a maximum starts. From -inf, a part of a row that is all -inf would give NaN."""
    return _call("lowest")


def minus(a: Expr, b: Expr) -> Expr:
    """A difference of close numbers, which TileLang cannot merge with what is around it."""
    return _call("minus", a, b)
