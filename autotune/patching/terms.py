"""What a node of a trace computes, in one spelling, and whether two such terms compute the same.

Functions, methods, operators and small layers become the same terms. So do `a / sqrt(b)` and `a * rsqrt(b)`, or
`x ** 2` and `x * x`. Sums and products are compared in any order and grouping, and casts between floats are ignored.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from .trace import unpack

Bindings = Mapping["Term", Any]
"""For each term of a pattern, the node or the plain value that it stands for."""

_PRECISION = 1e-6  # of a constant that is written out, such as 0.7978845608


@dataclass(eq=False)
class Term:
    """`args` are nodes, terms or plain values. A `leaf` is not looked into, and a `same` is its argument or a cast."""

    op: str
    args: tuple[Any, ...] = ()
    node: Node | None = None  # None for a step that has no node of its own, such as the sigmoid within a SiLU


def _op(name: str, *args: Any) -> Term:
    return Term(name, args)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _quotient(input: Any, other: Any) -> Term:
    if _is_number(other):
        return _op("mul", input, 1 / other)
    divisor = _read(other)
    return _op("mul", input, _op("rsqrt", *divisor.args) if divisor.op == "sqrt" else _op("reciprocal", other))


def _power(input: Any, exponent: Any) -> Term | None:
    if _is_number(exponent) and exponent in (2, 3):
        return _op("mul", *[input] * int(exponent))
    return _op("sqrt" if exponent > 0 else "rsqrt", input) if exponent in (0.5, -0.5) else None


def _gelu(input: Any, approximate: str = "none") -> Term | None:
    cubic = _op("add", input, _op("mul", 0.044715, input, input, input))
    curves = {
        "none": _op("erf", _op("mul", input, 0.5**0.5)),
        "tanh": _op("tanh", _op("mul", (2 / math.pi) ** 0.5, cubic)),
    }
    return _op("mul", 0.5, input, _op("add", 1, curves[approximate])) if approximate in curves else None


def _mean(input: Any, dim: Any, keepdim: bool = False) -> Term:
    return _op("mean", input, dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim, keepdim)


def _variance(
    input: Any, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = 1
) -> Term | None:
    centred = _op("add", input, _op("mul", -1, _mean(input, dim, True)))
    return _mean(_op("mul", centred, centred), dim, keepdim) if unbiased is False or correction == 0 else None


def _cast(input: Node, dtype: Any) -> Term | None:
    is_of_tensor = isinstance(dtype, Node) and dtype.target is getattr and dtype.args[1] == "dtype"
    return _op("same", input) if dtype is torch.float32 or is_of_tensor else None


def _item(input: Any, index: Any) -> Term:
    if isinstance(input, Node) and input.target is getattr and input.args[1] == "shape":
        return _op("size", input.args[0], index)
    return _op("getitem", input.args[0] if isinstance(input, Node) and input.target is unpack else input, index)


def _unary(name: str) -> Callable[..., Term]:
    return lambda input: _op(name, input)


# By the name of a function or a method. A call that does not fit, as with `alpha` or `out`, is read as it stands.
_READERS: dict[str, Callable[..., Term | None]] = {
    **{name: _unary(name) for name in ("erf", "reciprocal", "rsqrt", "sigmoid", "sqrt", "tanh")},
    "add": lambda input, other: _op("add", input, other),
    "sub": lambda input, other: _op("add", input, -other if _is_number(other) else _op("mul", -1, other)),
    "neg": lambda input: _op("mul", -1, input),
    "mul": lambda input, other: _op("mul", input, other),
    "div": _quotient,
    "truediv": _quotient,
    "floordiv": lambda input, other: _op("floordiv", input, other),
    "pow": _power,
    "square": lambda input: _power(input, 2),
    "silu": lambda input, inplace=False: None if inplace else _op("mul", input, _op("sigmoid", input)),
    "relu": lambda input, inplace=False: None if inplace else _op("relu", input),
    "gelu": _gelu,
    "mean": _mean,
    "var": _variance,
    "float": lambda input: _op("same", input),
    "to": _cast,
    "type": _cast,
    "type_as": lambda input, other: _op("same", input),
    "size": lambda input, dim: _op("size", input, dim),
    "getitem": _item,
    "chunk": lambda input, chunks, dim=0: _op("chunk", input, chunks, dim),
    "cat": lambda tensors, dim=0: _op("cat", tensors, dim),
    "stack": lambda tensors, dim=0: _op("stack", tensors, dim),
    "flatten": lambda input, start_dim=0, end_dim=-1: _op("flatten", input, start_dim, end_dim),
    "linear": lambda input, weight, bias=None: _op("linear", input, weight, bias),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _op(
        "layer_norm", input, normalized_shape, weight, bias, eps
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: _op(
        "rms_norm", input, normalized_shape, weight, eps
    ),
}
_NAMES = {
    id(function): name
    for name in _READERS
    for owner in (operator, torch, functional)
    if callable(function := getattr(owner, name, None))
}


def _read(node: Node) -> Term:
    if node.op not in ("call_function", "call_method"):
        return Term("leaf", (), node)
    name = node.target if isinstance(node.target, str) else _NAMES.get(id(node.target))
    try:
        term = _READERS[name](*node.args, **node.kwargs) if name in _READERS else None
    except (TypeError, ZeroDivisionError):
        term = None
    return Term(term.op, term.args, node) if term else _any_call(node)


def _any_call(node: Node) -> Term:
    """It equals only a call with the same arguments. A method is the function of its name, but for `where`."""
    is_method = isinstance(node.target, str) and node.target != "where"
    function = getattr(torch, str(node.target), node.target) if is_method else node.target
    return Term("call", (function, node.args, sorted(node.kwargs.items(), key=lambda pair: pair[0])), node)


def is_widening(node: Node) -> bool:
    is_to_float = node.target == "float" or torch.float32 in (*node.args[1:], *node.kwargs.values())
    return is_to_float and _read(node).op == "same"


def computes(node: Node) -> bool:
    """Whether it does arithmetic on a tensor, and is no mere cast, view or size."""
    return node.target not in (getattr, unpack) and _read(node).op not in (
        "leaf",
        "same",
        "size",
        "floordiv",
        "getitem",
        "chunk",
    )


def is_arithmetic(node: Node) -> bool:
    """Whether it is known to give a new tensor, and never a view."""
    return computes(node) and _read(node).op not in ("call", "flatten")


class Matcher:
    """Compares a pattern's terms with those of a trace. Each leaf of a pattern stands for any one value."""

    def __init__(self, look_into: Callable[[Node], Node | None]) -> None:
        self._look_into = look_into  # gives what the call of a layer returns, in terms of functions
        self._terms: dict[Node, Term] = {}

    def term(self, value: Any) -> Any:
        """Without the casts on top."""
        if not isinstance(value, Node):
            return value
        if value not in self._terms:
            inner = self._look_into(value) if value.op == "call_module" else None
            term = _read(value) if inner is None else _op("same", inner)
            self._terms[value] = self.term(term.args[0]) if term.op == "same" else term
        return self._terms[value]

    def matches(self, pattern: Any, value: Any, bound: Bindings) -> Iterator[Bindings]:
        wanted = self.term(pattern)
        if isinstance(wanted, Term) and wanted.op == "leaf":
            yield from _bind(wanted, value, bound)
        elif isinstance(wanted, Term):
            if isinstance(found := self.term(value), Term) and found.op == wanted.op:
                compare = self._in_any_order if found.op in ("add", "mul") else self._in_order
                yield from compare(wanted, found, {**bound, wanted: found.node})
        elif isinstance(wanted, slice) and isinstance(value, slice):
            ends = ((each.start or None, each.stop, each.step) for each in (wanted, value))
            yield from self._each(*ends, bound=bound)
        elif isinstance(wanted, tuple | list) and isinstance(value, tuple | list):
            yield from self._each(wanted, value, bound=bound)
        elif _are_equal(wanted, value):
            yield bound

    def _each(self, *sides: Any, bound: Bindings) -> Iterator[Bindings]:
        patterns, values = sides
        if not patterns and not values:
            yield bound
        elif len(patterns) == len(values):
            for further in self.matches(patterns[0], values[0], bound):
                yield from self._each(patterns[1:], values[1:], bound=further)

    def _in_order(self, wanted: Term, found: Term, bound: Bindings) -> Iterator[Bindings]:
        return self._each(wanted.args, found.args, bound=bound)

    def _in_any_order(self, wanted: Term, found: Term, bound: Bindings) -> Iterator[Bindings]:
        """An operand may itself be a sum or a product, so each way to open the brackets is tried."""
        *_, flat = self._opened(wanted.op, wanted.args, math.inf)
        scale, patterns = _scale_and_rest(wanted.op, flat)
        for operands in self._opened(found.op, found.args, len(patterns)):
            own_scale, values = _scale_and_rest(found.op, operands)
            if not _are_equal(scale, own_scale):  # a leaf of the pattern may stand for the difference
                values = (*values, own_scale / scale)
            if len(values) == len(patterns):
                for order in permutations(values):
                    yield from self._each(patterns, order, bound=bound)

    def _opened(self, op: str, operands: tuple[Any, ...], room: float, depth: int = 8) -> Iterator[tuple[Any, ...]]:
        """Those with at most `room` operands that are not numbers. In the last, all brackets are open."""
        if not operands:
            yield ()
            return
        first, rest = operands[0], operands[1:]
        if (left := room - (not _is_number(first))) >= 0:
            yield from ((first, *others) for others in self._opened(op, rest, left, depth))
        if depth and isinstance(term := self.term(first), Term) and term.op == op:
            yield from self._opened(op, (*term.args, *rest), room, depth - 1)


def _scale_and_rest(op: str, operands: tuple[Any, ...]) -> tuple[float, tuple[Any, ...]]:
    """A sum's numbers stay apart, since one may be an `eps`."""
    if op == "add":
        return 1, operands
    return math.prod(filter(_is_number, operands)), tuple(each for each in operands if not _is_number(each))


def _are_equal(first: Any, second: Any) -> bool:
    if _is_number(first) and _is_number(second):
        return math.isclose(first, second, rel_tol=_PRECISION)
    return type(first) is type(second) and first == second


def is_same(first: Any, second: Any) -> bool:
    """Each read of an attribute has a node of its own."""
    if isinstance(first, Node) and isinstance(second, Node) and first.op == second.op == "get_attr":
        return first.target == second.target
    return type(first) is type(second) and first == second


def _bind(leaf: Term, value: Any, bound: Bindings) -> Iterator[Bindings]:
    while isinstance(value, Node) and is_widening(value):  # an op reads the narrow tensor itself
        value = value.args[0]
    if not isinstance(value, Term) and is_same(bound.get(leaf, value), value):
        yield {**bound, leaf: value}
