"""Each operation as a C function, for both back ends. TileLang lacks some, and would reassociate the others.

`pwf_` take floats, `pwi_` integers and `pwb_` bools. `pwr_` are rough: right to about 1e-5, for 16-bit results.
"""

_LIBRARY = ("acos", "asin", "atan", "cosh", "erf", "erfc", "expm1", "log10", "log1p", "log2", "sinh", "tan", "tanh")
_OLD_LIBRARY = ("cos", "exp", "log", "sin")
ROUGH = ("erfc", "lgamma", "sigmoid")

_PRELUDE = r"""
#ifdef __CUDACC__
#define PW static __device__ __forceinline__
#define PW_LIBRARY(name) PW float pwf_##name(float x) { return name##f(x); }
#define PW_OLD_LIBRARY PW_LIBRARY
PW float pw_pow(float a, float b) { return powf(a, b); }
PW double pw_log(double x) { return log(x); }
PW float pw_log(float x) { return __logf(x); }
PW float pw_exp2(float x) { return exp2f(x); }
template <typename F> PW F pw_pick(bool first, F a, F b) { return first ? a : b; }
// One instruction each, for arguments of at least 1.
PW float pw_inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
PW float pw_log_large(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x * 0.69314718f; }
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>
#define PW static inline __attribute__((always_inline))
// glibc declares its vector functions only under -ffast-math. Under names of our own they need no such flag.
#define PW_SCALAR __attribute__((const, nothrow))
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define PW_SINCE_2_22 __attribute__((const, nothrow, simd("notinbranch")))
#else
#define PW_SINCE_2_22 PW_SCALAR
#endif
#if __GLIBC_MINOR__ >= 35
#define PW_SINCE_2_35 PW_SINCE_2_22
#else
#define PW_SINCE_2_35 PW_SCALAR
#endif
#define PW_LIBRARY(name) float pwf_##name(float) __asm__(#name "f") PW_SINCE_2_35;
#define PW_OLD_LIBRARY(name) float pwf_##name(float) __asm__(#name "f") PW_SINCE_2_22;
float pw_pow(float, float) __asm__("powf") PW_SINCE_2_22;
double pw_log(double) __asm__("log") PW_SINCE_2_22;
float pw_log(float) __asm__("logf") PW_SINCE_2_22;
float pw_exp2(float) __asm__("exp2f") PW_SINCE_2_35;
PW float pw_inverse(float x) { return 1.0f / x; }
PW float pw_log_large(float x) { return pw_log(x); }
// By bits. Given a choice, g++ moves calls into its arms, and then cannot vectorise the loop.
template <typename F> PW F pw_pick(bool first, F a, F b) {
  std::conditional_t<sizeof(F) == 4, uint32_t, uint64_t> mask = first, x, y;
  memcpy(&x, &a, sizeof x);
  memcpy(&y, &b, sizeof y);
  x = (x & -mask) | (y & ~-mask);
  memcpy(&a, &x, sizeof x);
  return a;
}
#endif
PW double pw_log_large(double x) { return pw_log(x); }
PW double pw_inverse(double x) { return 1.0 / x; }

// sin(pi r) / pi, for r up to a half.
template <typename F> PW F pw_sine(F r) {
  F s = r * r;
  return r + r * s * (F(-1.64493351) + s * (F(0.811720303) + s * (F(-0.190476878) + s * F(0.0247916751))));
}

// Stirling's series at |x| + steps, then the recurrence back, or for negative x the reflection. It has no branch.
template <typename F, int steps> PW F pw_lgamma(F x) {
  F z = fabs(x), w = z + steps, i = pw_inverse(w), s = i * i;
  F series = F(1.0 / 1260) + (steps > 2 ? s * (F(-1.0 / 1680) + s * F(1.0 / 1188)) : 0);
  series = i * (F(1.0 / 12) + s * (F(-1.0 / 360) + s * series));
  F stirling = (w - F(0.5)) * (pw_log_large(w) - 1) + F(0.4189385332046727) + series;
  F bounded = pw_pick(z < F(1e18), z, F(1e18)), product = bounded + 1;  // beyond, its logarithm is lost in the sum
  for (int k = 2; k < steps; ++k) product *= bounded + k;
  F r = bounded - rint(bounded), reflected = pw_sine(F(fabs(r))) * pw_inverse(product);
  F factor = pw_pick(x < 0, reflected, bounded * product);
  F result = pw_pick(x < 0, -stirling, stirling) - pw_log(factor);
  return pw_pick(factor == 0, F(INFINITY), pw_pick((x == 1) | (x == 2), F(0), result));
}
"""

_FLOATS = r"""
#ifdef __CUDACC__
PW float pwf_constant(int32_t bits) { return __int_as_float(bits); }
PW float pwf_mul(float a, float b) { return __fmul_rn(a, b); }  // never fused with an addition, as in eager PyTorch
PW float pwf_rsqrt(float x) { return rsqrtf(x); }
PW float pwf_lgamma(float x) { return lgammaf(x); }
PW float pwf_sixth(float x) { return pwf_mul(x, 1.0f / 6); }
#else
PW float pwf_constant(int32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
PW float pwf_mul(float a, float b) { return a * b; }
PW float pwf_rsqrt(float x) { return 1.0f / sqrtf(x); }
PW float pwf_lgamma(float x) { return pw_lgamma<double, 6>(x); }
PW float pwf_sixth(float x) { return x / 6; }
#endif
PW float pwf_div(float a, float b) { return a / b; }
PW float pwf_fma(float a, float b, float alpha) { return fmaf(alpha, b, a); }
PW float pwf_pow(float a, float b) { return pw_pow(a, b); }
PW float pwf_abs(float x) { return fabsf(x); }
PW float pwf_ceil(float x) { return ceilf(x); }
PW float pwf_floor(float x) { return floorf(x); }
PW float pwf_round(float x) { return rintf(x); }
PW float pwf_trunc(float x) { return truncf(x); }
PW float pwf_sqrt(float x) { return sqrtf(x); }
PW float pwf_reciprocal(float x) { return 1.0f / x; }
PW float pwf_sigmoid(float x) { return 1.0f / (1.0f + pwf_exp(-x)); }
PW float pwf_hardswish(float x) { return pwf_sixth(x * pwf_minimum(pwf_maximum(x + 3, 0), 6)); }
PW float pwr_sigmoid(float x) { return pw_inverse(1 + pw_exp2(-1.442695f * x)); }
PW float pwr_lgamma(float x) { return pw_lgamma<float, 2>(x); }

// erfc z = t 2^(p(t) - z^2 / ln 2) with t = 1 / (1 + z / 2), and p a minimax fit up to where the result underflows.
PW float pwr_erfc(float x) {
  float t = pw_inverse(1 + 0.5f * fabsf(x));
  float p = 0.36708951f + t * (0.68454287f + t * (-1.0231431f + t * 0.33007409f));
  p = -1.8272332f + t * (1.4686808f + t * p);
  float tail = t * pw_exp2(p - 1.442695f * (x * x));
  return pw_pick(x < 0, 2 - tail, tail);
}

// The asymptotic series six steps up, the recurrence back as one fraction, and for negative x the reflection.
PW float pwf_digamma(float single) {
  double x = single, z = pw_pick(x < 0, 1 - x, x), w = z + 6, i = 1 / w, s = i * i, above = 0, below = 1;
  double bounded = pw_pick(z < 1e30, z, 1e30), r = x - rint(x);
  for (int k = 0; k < 6; ++k) {
    above = above * (bounded + k) + below;
    below *= bounded + k;
  }
  double result = pw_log(w) - i / 2 - s * (1.0 / 12 - s * (1.0 / 120 - s * (1.0 / 252 - s / 240))) - above / below;
  double reflected = result - 3.141592653589793 * pw_sine(0.5 - fabs(r)) / pw_sine(r);
  return pw_pick(x == 0, -1 / x, pw_pick(x < 0, pw_pick(r == 0, double(NAN), reflected), result));
}
"""

# `F` is either type. A comparison gives an int32_t.
_BOTH = r"""
#define PW_BOTH(p, F) \
  PW F p##same(F x) { return x; } \
  PW F p##add(F a, F b) { return a + b; } \
  PW F p##sub(F a, F b) { return a - b; } \
  PW F p##neg(F x) { return -x; } \
  PW F p##relu(F x) { return pw_pick(x < 0, F(0), x); } \
  PW F p##sign(F x) { return (x > 0) - (x < 0); } \
  PW F p##maximum(F a, F b) { return pw_pick((a < b) | (b != b), b, a); } \
  PW F p##minimum(F a, F b) { return pw_pick((a > b) | (b != b), b, a); } \
  PW F p##where(int32_t condition, F a, F b) { return pw_pick(condition, a, b); } \
  PW int32_t p##isnan(F x) { return x != x; } \
  PW int32_t p##lt(F a, F b) { return a < b; } \
  PW int32_t p##le(F a, F b) { return a <= b; } \
  PW int32_t p##gt(F a, F b) { return a > b; } \
  PW int32_t p##ge(F a, F b) { return a >= b; } \
  PW int32_t p##eq(F a, F b) { return a == b; } \
  PW int32_t p##ne(F a, F b) { return a != b; } \
  PW int32_t p##logical_not(F x) { return x == 0; } \
  PW int32_t p##logical_and(F a, F b) { return (a != 0) & (b != 0); } \
  PW int32_t p##logical_or(F a, F b) { return (a != 0) | (b != 0); }
PW_BOTH(pwf_, float)
PW_BOTH(pwi_, int64_t)
PW_BOTH(pwb_, int32_t)
PW int64_t pwi_mul(int64_t a, int64_t b) { return (uint64_t)a * (uint64_t)b; }
PW int64_t pwi_fma(int64_t a, int64_t b, int64_t alpha) { return (uint64_t)a + (uint64_t)b * (uint64_t)alpha; }
PW int64_t pwi_abs(int64_t x) { return x < 0 ? -(uint64_t)x : x; }
PW int64_t pwi_bitwise_and(int64_t a, int64_t b) { return a & b; }
PW int64_t pwi_bitwise_or(int64_t a, int64_t b) { return a | b; }
PW int64_t pwi_bitwise_not(int64_t x) { return ~x; }
PW int64_t pwi_as_uint8(int64_t x) { return (uint8_t)x; }
PW int64_t pwi_as_int8(int64_t x) { return (int8_t)x; }
PW int64_t pwi_as_int16(int64_t x) { return (int16_t)x; }
PW int64_t pwi_as_int32(int64_t x) { return (int32_t)x; }
PW int32_t pwb_fma(int32_t a, int32_t b, int32_t alpha) { return a | (b & alpha); }
"""

SOURCE = "\n".join(
    [
        "#ifndef POINTWISE_MATH",  # kernels are compiled in batches
        "#define POINTWISE_MATH",
        _PRELUDE,
        'extern "C" {',
        *(f"PW_LIBRARY({name})" for name in _LIBRARY),
        *(f"PW_OLD_LIBRARY({name})" for name in _OLD_LIBRARY),
        _BOTH,
        _FLOATS,
        "}",
        "#endif",
        "",
    ]
)
