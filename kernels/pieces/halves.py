"""16-bit floats on the CPU, as integer arithmetic that the compiler vectorises.

TileLang's C target has no bfloat16, and converts float16 one element at a time.
"""

from dataclasses import replace
from typing import Any

import tilelang.language as T

from autotune import TensorSpec


def as_stored(spec: TensorSpec) -> TensorSpec:
    """How a kernel declares the tensor."""
    return replace(spec, dtype="uint16") if spec.itemsize == 2 else spec


def _bits(value: Any) -> Any:
    return T.reinterpret(value, "uint32")


def _float(bits: Any) -> Any:
    return T.reinterpret(bits, "float32")


def widen(stored: Any, dtype: str) -> Any:
    if dtype == "float32":
        return stored
    bits = T.cast(stored, "uint32")
    if dtype == "bfloat16":
        return _float(bits << 16)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + T.Select(magnitude >= 0x7C00, T.uint32(224 << 23), T.uint32(112 << 23))
    subnormal = _bits(T.cast(T.cast(magnitude, "int32"), "float32") / 4096 / 4096)
    return _float(T.Select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16))


def narrow(value: Any, dtype: str) -> Any:
    """Rounds to nearest, ties to even. `value` is read several times, so it should be a variable."""
    if dtype == "float32":
        return value
    bits = _bits(value)
    magnitude = bits & 0x7FFFFFFF
    is_nan = magnitude > 0x7F800000
    if dtype == "bfloat16":
        return T.cast(T.Select(is_nan, T.uint32(0x7FC0), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16), "uint16")
    normal = T.min((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13, T.uint32(0x7C00))
    subnormal = _bits(_float(magnitude) + 0.5) - (126 << 23)  # the addition rounds at float16's last place
    rounded = T.Select(is_nan, T.uint32(0x7E00), T.Select(magnitude < (113 << 23), subnormal, normal))
    return T.cast(rounded | ((bits >> 16) & 0x8000), "uint16")
