"""The derivative of each operation, and the chain rule. They are PyTorch's, at kinks and in what they read too."""

import math
from collections.abc import Callable, Collection

import torch

from .steps import Formula, in_order, number
from .values import LEAVES, Value, where

Part = Value | int | None
"""What an operand gets of a gradient: None if it has none, and 0 if it is zero everywhere."""

_ERF_SLOPE = 2 / math.sqrt(math.pi)

# From the result's gradient `g`, and either the input `x` or the result `y`.
OF_UNARY: dict[str, Callable[..., Value | int]] = {
    "abs": lambda g, x: g * Value("sign", x),
    "acos": lambda g, x: g * -(1 - x * x).rsqrt(),
    "asin": lambda g, x: g * (1 - x * x).rsqrt(),
    "atan": lambda g, x: g / (x * x + 1),
    "cos": lambda g, x: g * -x.sin(),
    "cosh": lambda g, x: g * x.sinh(),
    "erf": lambda g, x: _ERF_SLOPE * (-(x * x)).exp() * g,
    "erfc": lambda g, x: -_ERF_SLOPE * (-(x * x)).exp() * g,
    "exp": lambda g, y: g * y,
    "expm1": lambda g, y: g * (y + 1),
    "hardswish": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "lgamma": lambda g, x: g * Value("digamma", x),
    "log": lambda g, x: g / x,
    "log10": lambda g, x: g / (x * math.log(10)),
    "log1p": lambda g, x: g / (x + 1),
    "log2": lambda g, x: g / (x * math.log(2)),
    "neg": lambda g: -g,
    "reciprocal": lambda g, y: -g * (y * y),
    "relu": lambda g, y: where(y <= 0, 0, g),
    "rsqrt": lambda g, y: -0.5 * g * y**3,
    "sigmoid": lambda g, y: g * (1 - y) * y,
    "sin": lambda g, x: g * x.cos(),
    "sinh": lambda g, x: g * x.cosh(),
    "sqrt": lambda g, y: g / (2 * y),
    "tan": lambda g, y: g * (1 + y * y),
    "tanh": lambda g, y: g * (1 - y * y),
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), lambda g: 0),
}


def _split_ties(g: Value, a: Value, b: Value, loses: Value) -> Value:
    return where(loses, 0, where(a == b, g * 0.5, g))


def _of_clamp(g: Value, a: Value, bound: Value, passes: Value, is_held: Value) -> tuple[Part, Part]:
    """At the bound PyTorch used to pass the gradient. Since 2.14 a number takes it, and a tensor takes half."""
    if torch.__version__ < "2.14":
        return where(passes | (a == bound), g, 0), where(is_held, g, 0)
    tie = 0 if bound.is_number else where(a == bound, g * 0.5, 0)
    return where(passes, g, tie), where(is_held, g, tie)


def _of_power(g: Value, y: Value, a: Value, b: Value) -> tuple[Part, Part]:
    """Constants are worked out here, since PyTorch's functions would not take them."""
    if b.op == "constant":
        exponent = number(b.operands[0])
        return g * (exponent * a ** (exponent - 1)) if exponent else 0, None
    if a.op == "constant" and (base := number(a.operands[0])):
        return None, g * (y * (math.log(base) if base > 0 else math.nan))
    if a.op == "constant":
        return None, g * where(b >= 0, 0, y * -math.inf)
    return where(b == 0, 0, g * (b * a ** (b - 1))), g * where((a == 0) & (b >= 0), 0, y * a.log())


# From `g`, the result and the operands, to a gradient for each operand. Any other operation has none.
_OF_OTHERS: dict[str, Callable[..., tuple[Part, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    **dict.fromkeys(("div", "quotient"), lambda g, y, a, b: (g / b, -g * (y / b))),
    "pow": _of_power,
    "maximum": lambda g, y, a, b: (_split_ties(g, a, b, a < b), _split_ties(g, a, b, a > b)),
    "minimum": lambda g, y, a, b: (_split_ties(g, a, b, a > b), _split_ties(g, a, b, a < b)),
    "clamp_min": lambda g, y, a, b: _of_clamp(g, a, b, a > b, a < b),
    "clamp_max": lambda g, y, a, b: _of_clamp(g, a, b, a < b, a > b),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
}


def reads(function: str) -> str | None:
    """What a unary function's derivative needs: `x`, `y` or neither."""
    return next(iter(OF_UNARY[function].__code__.co_varnames[1:]), None)


def _unary_gradient(function: str, gradient: Value, saved: Value) -> Value | int:
    return OF_UNARY[function](gradient, saved) if reads(function) else OF_UNARY[function](gradient)


def _unary_formula(function: str) -> Formula:
    seed = Value("tensor", "grad_out")
    return Formula.of({"grad_input": Value("like", _unary_gradient(function, seed, Value("tensor", "saved")), seed)})


UNARY_GRADIENTS = {function: _unary_formula(function) for function in OF_UNARY}
"""The formulas of `unary_backward`."""


def gradients(result: Value, seed: Value, wanted: Collection[str]) -> dict[str, Value]:
    """Those of the wanted tensors that the result depends on smoothly, with the shape and dtype of `seed`."""
    totals, found = {id(result): seed}, {}
    for value in reversed(in_order([result])):
        if (gradient := totals.get(id(value))) is None:
            continue
        if value.op in LEAVES:
            if value.op == "tensor" and value.operands[0] in wanted:
                found[value.operands[0]] = Value("like", gradient, seed)
            continue
        for operand, part in zip(value.operands, _parts(value, gradient), strict=False):
            if part is not None:
                part = Value("like", part, seed) if isinstance(part, int) else part
                totals[id(operand)] = totals[id(operand)] + part if id(operand) in totals else part
    return found


def _parts(value: Value, gradient: Value) -> tuple[Part, ...]:
    if value.op in OF_UNARY:
        return (_unary_gradient(value.op, gradient, value if reads(value.op) == "y" else value.operands[0]),)
    return _OF_OTHERS[value.op](gradient, value, *value.operands) if value.op in _OF_OTHERS else ()
