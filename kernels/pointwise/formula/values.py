"""Symbolic values. Python's operators and PyTorch's functions build an expression of them, and compute nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import torch

from autotune import UnsupportedError

UNARY = (
    "abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor", "hardswish", "isnan",
    "lgamma", "log", "log10", "log1p", "log2", "neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sin", "sinh",
    "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LEAVES = ("tensor", "scalar", "constant")


Operand: TypeAlias = "Value | float"
Method = Callable[..., "Value"]


def refuse(operation: str) -> NoReturn:
    raise UnsupportedError(f"{operation} cannot be fused")


def _operator(op: str) -> Method:
    return lambda self, *others: call(op, self, *others)


def _operators(op: str) -> tuple[Method, Method, Method]:
    """For `value + other`, `other + value` and `value += other`. The last would change a tensor, but not a number."""
    return (
        _operator(op),
        lambda self, other: call(op, other, self),
        lambda self, other: call(op, self, other) if self.is_number else refuse(f"{op} in place"),
    )


def _refused(operation: str) -> Method:
    return lambda *_: refuse(operation)


class Value:
    """An operation and its operands. Those of a leaf are text: a name, a name and a dtype, or a number."""

    operands: tuple[Any, ...]
    is_number: bool  # made of scalars and constants alone

    def __init__(self, op: str, *operands: Operand | str) -> None:
        self.op = op
        if op in LEAVES:
            self.operands, self.is_number = operands, op != "tensor"
        else:
            self.operands = tuple(map(as_value, operands))
            self.is_number = all(each.is_number for each in self.operands)

    @classmethod
    def __torch_function__(
        cls, function: Method, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> Value:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Method:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(call, name, self) if name in FUNCTIONS else refuse(name)

    def __bool__(self) -> bool:
        return refuse("a branch on an argument's value (use torch.where)")

    def __float__(self) -> float:
        return refuse("turning an argument into a Python number, as `math` and `float` do,")

    def where(self, condition: Operand, other: Operand) -> Value:
        return where(condition, self, other)  # the method's receiver is the function's second argument

    def __pos__(self) -> Value:
        return self

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("div")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__  # which `__eq__` would take away

    __matmul__ = __rmatmul__ = _refused("matmul (@), unlike F.linear,")
    __floordiv__ = __rfloordiv__ = _refused("floor_divide (//)")
    __mod__ = __rmod__ = _refused("remainder (%)")
    __getitem__ = _refused("indexing")
    __xor__, __lshift__, __rshift__, __len__, __setitem__, __round__ = (
        _refused(f"Python's {name}") for name in ("xor", "lshift", "rshift", "len", "setitem", "round")
    )


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, torch.Tensor):
        return refuse("a tensor that is not one of its arguments")
    for kind in (bool, int, float):
        if isinstance(operand, kind):
            return Value("constant", repr(kind(operand)))  # as text, 1, 1.0 and True differ, and so do 0.0 and -0.0
    return refuse(f"an operand of type {type(operand).__name__}")


def where(condition: Operand, input: Operand, other: Operand) -> Value:
    return Value("where", condition, input, other)


def _clamp(input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None and max is None:
        return refuse("clamp without a bound")
    raised = input if min is None else Value("clamp_min", input, min)
    return raised if max is None else Value("clamp_max", raised, max)


def _with_alpha(op: str, input: Operand, other: Operand, *, alpha: Operand = 1) -> Value:
    return Value(op, input, other if type(alpha) is int and alpha == 1 else Value("mul", other, alpha))


def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    return Value("div", input, other) if rounding_mode is None else refuse("div with a rounding_mode")


def _pow(input: Value, exponent: Operand) -> Value:
    """The exponents for which PyTorch has exact shortcuts."""
    if type(exponent) in (int, float) and exponent in (2, 3):
        base = input if type(exponent) is int else input * 1.0
        return base * base if exponent == 2 else base * base * base
    if type(exponent) is float and abs(exponent) == 0.5:
        return Value("sqrt" if exponent > 0 else "rsqrt", input)
    return Value("pow", input, exponent)


def _round(input: Value, *, decimals: int = 0) -> Value:
    if not decimals:
        return Value("round", input)
    scale = 10.0 ** abs(decimals)
    # Not `div`, which on CUDA multiplies by a constant's reciprocal.
    if decimals > 0:
        return Value("quotient", Value("round", input * scale), scale)
    return Value("round", Value("quotient", input, scale)) * scale


GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2 u
GELU_CUBIC = 0.044715 * GELU_LINEAR
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}  # by `approximate`
SHARES: dict[str, Method] = {
    "silu": lambda x: x.sigmoid(),
    "gelu": lambda x: (x * -math.sqrt(0.5)).erfc() * 0.5,
    "gelu_tanh": lambda x: (x * (x * x * GELU_CUBIC + GELU_LINEAR)).sigmoid(),
}
"""Each activation is `x * share(x)`. These forms do not cancel at negative `x`, as `1 + erf` and `1 + tanh` do."""


def activated(function: str, input: Value, inplace: bool = False) -> Value:
    return refuse(f"{function} in place") if inplace else input * SHARES[function](input)


def _gelu(input: Value, approximate: str = "none") -> Value:
    return activated(GELUS[approximate], input) if approximate in GELUS else refuse("this form of gelu")


def _linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    """No pointwise kernel computes it: kernels/fuse/linear.py takes it out of the formula."""
    return Value("linear", input, weight) if bias is None else Value("linear", input, weight, bias)


def _unary(op: str, input: Value, inplace: bool = False) -> Value:
    return refuse(f"{op} in place") if inplace else Value(op, input)


def _binary(op: str, input: Operand, other: Operand) -> Value:
    return Value(op, input, other)


_BINARY = (*COMPARISONS, "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "logical_and", "logical_or")
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{op: partial(_unary, op) for op in (*UNARY, "bitwise_not", "logical_not")},
    **{op: partial(_binary, op) for op in _BINARY},
    **{op: partial(_with_alpha, op) for op in ("add", "sub")},
    "div": _div,
    "gelu": _gelu,
    "silu": partial(activated, "silu"),
    "linear": _linear,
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


def call(name: str, /, *arguments: object, **options: object) -> Value:
    """PyTorch's function of this name, on values."""
    if options.pop("out", None) is not None:
        return refuse(f"{name} with out=")
    if name not in FUNCTIONS:
        return refuse(name)
    try:
        return FUNCTIONS[name](*arguments, **options)
    except TypeError:
        return refuse(f"this form of {name}")
