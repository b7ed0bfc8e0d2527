"""Symbolic values. Python's operators and PyTorch's functions build an expression of them, and compute nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autotune import UnsupportedError

UNARY = (
    "abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor", "hardswish", "isnan",
    "lgamma", "log", "log10", "log1p", "log2", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sin", "sinh",
    "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LEAVES = ("tensor", "scalar", "constant")


def refuse(operation: str, *_: Any, **__: Any) -> Any:
    raise UnsupportedError(f"{operation} cannot be fused")


class Value:
    """The operands of a leaf are text: a name, a name and a dtype, or a number."""

    operands: tuple[Any, ...]
    is_number: bool  # made of scalars and constants alone
    __add__: Any  # `_define_operators` gives it these, and the others
    __mul__: Any

    def __init__(self, op: str, *operands: Any) -> None:
        self.op = op
        self.operands = operands if op in LEAVES else tuple(map(as_value, operands))
        self.is_number = op != "tensor" and (op in LEAVES or all(each.is_number for each in self.operands))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(call, name, self) if name in FUNCTIONS else refuse(name)

    def __bool__(self) -> bool:
        return refuse("a branch on an argument's value (use torch.where)")

    def __float__(self) -> float:
        return refuse("turning an argument into a Python number, as `math` and `float` do,")

    def __getitem__(self, index: Any) -> Value:
        return refuse("indexing")


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, torch.Tensor):
        return refuse("a tensor that is not one of its arguments")
    for kind in (bool, int, float):
        if isinstance(operand, kind):
            return Value("constant", repr(kind(operand)))  # as text, 1, 1.0 and True differ, and so do 0.0 and -0.0
    return refuse(f"an operand of type {type(operand).__name__}")


def where(condition: Any, input: Any, other: Any) -> Value:
    return Value("where", condition, input, other)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        return refuse("clamp without a bound")
    raised = input if min is None else Value("clamp_min", input, min)
    return raised if max is None else Value("clamp_max", raised, max)


def _with_alpha(op: str, input: Any, other: Any, *, alpha: Any = 1) -> Value:
    return Value(op, input, other if type(alpha) is int and alpha == 1 else Value("mul", other, alpha))


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    return Value("div", input, other) if rounding_mode is None else refuse("div with a rounding_mode")


def _pow(input: Any, exponent: Any) -> Value:
    """The exponents for which PyTorch has exact shortcuts."""
    if type(exponent) in (int, float) and exponent in (2, 3):
        base = input if type(exponent) is int else input * 1.0
        return base * base if exponent == 2 else base * base * base
    if type(exponent) is float and abs(exponent) == 0.5:
        return Value("sqrt" if exponent > 0 else "rsqrt", input)
    return Value("pow", input, exponent)


def _round(input: Any, *, decimals: int = 0) -> Value:
    if not decimals:
        return Value("round", input)
    scale = 10.0 ** abs(decimals)
    # Not `div`, which on CUDA multiplies by a constant's reciprocal.
    if decimals > 0:
        return Value("quotient", Value("round", input * scale), scale)
    return Value("round", Value("quotient", input, scale)) * scale


def _unary(op: str, input: Any, inplace: bool = False) -> Value:
    return refuse(f"{op} in place") if inplace else Value(op, input)


def _binary(op: str, input: Any, other: Any) -> Value:
    return Value(op, input, other)


_BINARY = (*COMPARISONS, "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "logical_and", "logical_or")
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{op: partial(_unary, op) for op in (*UNARY, "bitwise_not", "logical_not")},
    **{op: partial(_binary, op) for op in _BINARY},
    **{op: partial(_with_alpha, op) for op in ("add", "sub")},
    "div": _div,
    "pow": _pow,
    "round": _round,
    "square": lambda input: _pow(input, 2),
    "where": where,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
}
_SYNONYMS = {"clip": "clamp", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
FUNCTIONS |= {name: FUNCTIONS[same] for name, same in _SYNONYMS.items()}


def call(name: str, /, *arguments: Any, **options: Any) -> Value:
    if options.pop("out", None) is not None:
        return refuse(f"{name} with out=")
    if name not in FUNCTIONS:
        return refuse(name)
    try:
        return FUNCTIONS[name](*arguments, **options)
    except TypeError:
        return refuse(f"this form of {name}")


def _define_operators() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Value, f"__{name}__", lambda self, *others: method(self, *others))

    def update(op: str, target: Value, other: Any) -> Value:
        return call(op, target, other) if target.is_number else refuse(f"{op} in place")

    arithmetic = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
    for name, op in (arithmetic | {"and": "bitwise_and", "or": "bitwise_or"}).items():
        define(name, partial(call, op))
        define(f"r{name}", lambda self, other, op=op: call(op, other, self))
        define(f"i{name}", partial(update, op))
    for name, op in {"neg": "neg", "abs": "abs", "invert": "bitwise_not", **{op: op for op in COMPARISONS}}.items():
        define(name, partial(call, op))
    define("pos", lambda self: self)
    for name, operation in {"matmul": "matmul (@)", "floordiv": "floor_divide (//)", "mod": "remainder (%)"}.items():
        define(name, partial(refuse, operation))
        define(f"r{name}", partial(refuse, operation))
    for name in ("xor", "lshift", "rshift", "len", "setitem", "round"):
        define(name, partial(refuse, f"Python's {name}"))
    # The method's receiver is the function's second argument.
    Value.where = lambda self, condition, other: where(condition, self, other)  # type: ignore[attr-defined]


_define_operators()
