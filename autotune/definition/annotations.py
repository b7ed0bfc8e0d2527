"""Reduces an annotation, in any of Python's spellings, to the classes that it allows.

`typing.get_type_hints` cannot do the evaluating: it gives up on a whole signature at one name that only a type checker
knows, and on text such as `Tensor["rows"]` or `"Tensor" | None`.
"""

from __future__ import annotations

import ast
import types
import typing
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Final, ForwardRef, Literal, TypeVar, Union

import torch

from .scopes import Scope

_MOST_DEPTH = 24  # an alias may refer to itself


class Unresolved:
    """Stands for a name that exists only for a type checker."""


@dataclass(frozen=True)
class Several:
    """A list or a tuple. `items` has the choices for each position of a tuple, or once for all of any other."""

    items: tuple[Choices, ...]


Choices = tuple[type | Several, ...]
"""The members of a union. Every kind of tensor is `torch.Tensor`, and what says nothing useful is `object`."""


def choices_of(annotation: Any, function: Callable[..., Any]) -> Choices:
    """`annotation` is one of `function`'s."""
    return _choices(annotation, Scope(function), 0)


def allowed_types(annotation: Any, function: Callable[..., Any]) -> tuple[type, ...]:
    """The classes that one of `function`'s annotations allows, as `autotune.op` reads it. It is for makers of ops.

    Every kind of tensor is `torch.Tensor`, and every sequence `list`. A name that cannot be found allows none.
    """
    choices = (list if isinstance(each, Several) else each for each in choices_of(annotation, function))
    return tuple(each for each in choices if each is not Unresolved)


def _choices(hint: Any, scope: Scope, depth: int) -> Choices:
    def any_of(*hints: Any) -> Choices:
        return tuple(choice for each in hints for choice in _choices(each, scope, depth + 1))

    if depth > _MOST_DEPTH:
        return ()
    if hint is None:
        return (types.NoneType,)
    if isinstance(hint, str | ForwardRef):
        return any_of(_evaluated(hint if isinstance(hint, str) else hint.__forward_arg__, scope))
    if isinstance(hint, TypeVar):
        return any_of(*hint.__constraints__ or [hint.__bound__ or object])
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Union or origin is types.UnionType:
        return any_of(*arguments)
    if origin is Annotated or origin is Final:
        return any_of(*arguments[:1])
    if origin is Literal:
        return any_of(*map(type, arguments))
    if (meaning := _behind(origin, arguments)) is not origin:
        return any_of(meaning)
    if not isinstance(origin, type):
        return (object,)
    if issubclass(origin, torch.Tensor) or isinstance(origin, type(torch.FloatTensor)):
        return (torch.Tensor,)
    if origin is torch.Size:
        return (Several(((int,),)),)
    if issubclass(origin, tuple) and hasattr(origin, "_fields"):
        fields = Scope(origin) if origin.__module__ != scope.module else scope
        hints = (getattr(origin, "__annotations__", {}).get(name, Unresolved) for name in origin._fields)
        return (Several(tuple(_choices(each, fields, depth + 1) for each in hints)),)
    if issubclass(origin, list | tuple) or origin in (Sequence, MutableSequence):
        return (Several(tuple(any_of(each) for each in arguments if each is not ...)),)
    return (origin,)


def _behind(origin: Any, arguments: tuple[Any, ...]) -> Any:
    """What a `type` alias, a NewType or one of jaxtyping's arrays stands for. Anything else stands for itself."""
    if type(origin).__name__ == "TypeAliasType":  # of `typing` or of `typing_extensions`
        try:
            return origin.__value__[arguments] if arguments else origin.__value__
        except (NameError, TypeError):
            return Unresolved
    return getattr(origin, "__supertype__", None) or getattr(origin, "array_type", origin)


def _evaluated(text: str, scope: Scope) -> Any:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body, scope)
    except SyntaxError:
        return Unresolved


def _value(node: ast.expr, scope: Scope) -> Any:
    """Part by part, so that one unknown name spoils only itself."""
    with suppress(Exception):
        return eval(compile(ast.Expression(node), "<annotation>", "eval"), {}, scope)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        origin: Any = Union
        nodes = [node.left, node.right]
    elif isinstance(node, ast.Subscript):
        origin, nodes = (
            _value(node.value, scope),
            node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice],
        )
    else:
        return Unresolved
    parts = tuple(_value(each, scope) for each in nodes)
    if origin is Unresolved:  # as jaxtyping's `Float[Tensor, "rows"]` is, where that is not installed
        return torch.Tensor if parts and _choices(parts[0], scope, 1) == (torch.Tensor,) else Unresolved
    try:
        return origin[parts[0] if len(parts) == 1 else parts]
    except (TypeError, SyntaxError):  # it takes no subscript
        return origin
