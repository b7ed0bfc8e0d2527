"""The activations of activations.py and their gradients, for the kernels of both devices.

A kernel has time for only a few dozen instructions on each element, and a CPU loop with a call of `expf` or `erff` is
not vectorised. So the smooth ones are made of one power of two and one reciprocal, and are right to about 1e-6.
Arguments are read several times, so they should be variables. Every comparison lets a NaN go where PyTorch's does.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tilelang.language as T
from tilelang import tvm

from ..pieces.buffers import opaque
from ..pieces.types import Expr
from .activations import CLAMP_PASSES_AT_BOUNDS

_LOG2_E = math.log2(math.e)
_ERFC_SCALE, _ERFC_SERIES = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""Formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions."""
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2 u
_TANH_CUBIC = 0.044715 * _TANH_LINEAR


class Curve(NamedTuple):
    value: Callable[[Expr], Expr]
    gradient: Callable[[Expr, Expr], Expr]  # from the argument, and the gradient of the result


def _on_cuda() -> bool:
    return bool(tvm.target.Target.current().kind.name == "cuda")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return _polynomial(x, rest) * x + first if rest else T.float32(first)


def _exp2(x: Expr) -> Expr:
    """On a CPU, a NaN gives 0; every caller multiplies by its own argument, which brings the NaN back."""
    if _on_cuda():
        return opaque(T.call_pure_extern("float32", "exp2f", x))
    x = opaque(x)
    x = opaque(T.Select(x > -127, x, T.float32(-127)))
    x = opaque(T.Select(x < 128, x, T.float32(128)))
    exponent = opaque(T.cast(x + 127.5, "int32"))  # as a float holds it: 0 stands for zero, and 255 for infinity
    fraction = opaque(x - T.cast(exponent - 127, "float32"))
    series = [math.log(2) ** power / math.factorial(power) for power in range(7)]
    return opaque(_polynomial(fraction, series) * T.reinterpret(exponent << 23, "float32"))


def _reciprocal(x: Expr) -> Expr:
    """Of a number that is at least 1."""
    return opaque(T.call_pure_extern("float32", "__fdividef", T.float32(1), x) if _on_cuda() else 1 / x)


def _clamp(x: Expr) -> Expr:
    return T.Select(x < 0, T.float32(0), T.Select(x > 6, T.float32(6), x))


def _relu6_gradient(x: Expr, grad: Expr) -> Expr:
    return T.Select(x <= 0, T.float32(0), T.Select(x >= 6, T.float32(0), grad))


def _clamp_gradient(x: Expr, grad: Expr) -> Expr:
    above, below = (x >= 0, x <= 6) if CLAMP_PASSES_AT_BOUNDS else (x > 0, x < 6)
    return T.Select(above, T.Select(below, grad, T.float32(0)), T.float32(0))


def _hardswish(x: Expr) -> Expr:
    return opaque(x * _clamp(opaque(x + 3))) * (1 / 6)


def _hardswish_gradient(x: Expr, grad: Expr) -> Expr:
    curved = opaque(grad * (x * (1 / 3) + 0.5))
    return T.Select(x <= -3, T.float32(0), T.Select(x < 3, curved, grad))


def _sigmoid(x: Expr) -> Expr:
    return _reciprocal(1 + _exp2(x * -_LOG2_E))


def _silu_gradient(x: Expr, grad: Expr) -> Expr:
    sigmoid = _sigmoid(x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _normal(x: Expr) -> tuple[Expr, Expr]:
    """The normal distribution's share below `x`, and its density there."""
    bell = _exp2(x * x * (-_LOG2_E / 2))
    t = _reciprocal(1 + T.Select(x < 0, -x, x) * (_ERFC_SCALE / math.sqrt(2)))
    tail = opaque(_polynomial(t, [each / 2 for each in _ERFC_SERIES]) * t * bell)
    return T.Select(x < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def _gelu_gradient(x: Expr, grad: Expr) -> Expr:
    share, density = _normal(x)
    return grad * (share + x * density)


def _tanh_share(x: Expr) -> Expr:
    return _reciprocal(1 + _exp2(x * _polynomial(x * x, [_TANH_LINEAR * -_LOG2_E, _TANH_CUBIC * -_LOG2_E])))


def _gelu_tanh_gradient(x: Expr, grad: Expr) -> Expr:
    share = _tanh_share(x)
    return grad * share * (1 + x * (1 - share) * _polynomial(x * x, [_TANH_LINEAR, 3 * _TANH_CUBIC]))


CURVES: dict[str | None, Curve] = {
    "relu6": Curve(_clamp, _relu6_gradient),
    "clamp6": Curve(_clamp, _clamp_gradient),
    "silu": Curve(lambda x: x * _sigmoid(x), _silu_gradient),
    "hardswish": Curve(_hardswish, _hardswish_gradient),
    "gelu": Curve(lambda x: x * _normal(x)[0], _gelu_gradient),
    "gelu_tanh": Curve(lambda x: x * _tanh_share(x), _gelu_tanh_gradient),
}
