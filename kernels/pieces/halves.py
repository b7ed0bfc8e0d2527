"""16-bit floats on the CPU, as integer arithmetic that the compiler vectorises.

TileLang's C target has no bfloat16, and converts float16 one element at a time.
"""

from dataclasses import replace

import tilelang.language as T

from autotune import TensorSpec

from .types import Expr


def as_stored(spec: TensorSpec) -> TensorSpec:
    """How a kernel declares the tensor."""
    return replace(spec, dtype="uint16") if spec.itemsize == 2 else spec


def _bits(value: Expr) -> Expr:
    """Signed: TileLang rewrites a comparison of unsigned numbers as a division."""
    return T.reinterpret(value, "int32")


def _float(bits: Expr) -> Expr:
    return T.reinterpret(bits, "float32")


def widen(stored: Expr, dtype: str) -> Expr:
    if dtype == "float32":
        return stored
    shifted = T.cast(stored, "uint32") << 16
    if dtype == "bfloat16":
        return _float(shifted)
    # Adding to the exponent's field rebiases it. A subnormal gets a leading 1, which is subtracted as a float.
    magnitude = T.cast((shifted >> 3) & 0x0FFFE000, "int32")
    normal = magnitude + T.Select(magnitude >= 31 << 23, 224 << 23, 112 << 23)
    subnormal = _bits((_float(magnitude + (127 << 23)) - 1) / 16384)
    return _float(T.Select(magnitude < 1 << 23, subnormal, normal) | T.cast(shifted & T.uint32(1 << 31), "int32"))


def narrow(value: Expr, dtype: str) -> Expr:
    """Rounds to nearest, ties to even. `value` is read several times, so it should be a variable."""
    if dtype == "float32":
        return value
    bits = _bits(value)
    magnitude, sign = bits & 0x7FFFFFFF, (bits >> 16) & 0x8000
    is_nan, finite = magnitude > 0x7F800000, T.min(magnitude, 0x7F800000)
    if dtype == "bfloat16":
        return T.cast(T.Select(is_nan, 0x7FC0, (finite + 0x7FFF + ((finite >> 16) & 1)) >> 16) | sign, "uint16")
    normal = T.min((finite - (112 << 23) + 0xFFF + ((finite >> 13) & 1)) >> 13, 0x7C00)
    subnormal = _bits(_float(magnitude) + 0.5) - (126 << 23)  # the addition rounds at float16's last place
    return T.cast(T.Select(is_nan, 0x7E00, T.Select(magnitude < 113 << 23, subnormal, normal)) | sign, "uint16")
