"""Tells which parameters of a fused function are tensors, and which are numbers."""

import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from autotune import DefinitionError

# The ops' outputs, arguments and callbacks use these.
_RESERVED = ("out", "grad_out", "wanted", "needs", "shapes", "strides")
# A union is of the first kind that it allows.
_KINDS = (torch.Tensor, float, int, bool)
# These may have been imported only for a type checker.
_USUAL_NAMES = {**vars(typing), "torch": torch, "Tensor": torch.Tensor}


def parameters_of(function: Callable[..., object], title: str) -> list[inspect.Parameter]:
    """Each annotated with its kind, as text: `Tensor`, `float`, `int` or `bool`."""
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        raise DefinitionError(f"{title} has no signature to read; wrap it in a lambda") from None
    names = _USUAL_NAMES | _globals_of(function)
    return [each.replace(annotation=_kind(each, names, title)) for each in declared]


def _globals_of(function: Callable[..., object]) -> dict[str, object]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals_of(function.func)
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(function, "__globals__", vars(module) if module else {})


def _kind(parameter: inspect.Parameter, names: Mapping[str, object], title: str) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD, parameter.POSITIONAL_ONLY):
        raise DefinitionError(f"{title}: every argument of a fused function needs a name, unlike {parameter}")
    if parameter.name in _RESERVED:
        raise DefinitionError(f"{title}: an argument of a fused function cannot be called {parameter.name!r}")
    implied = torch.Tensor if parameter.default is parameter.empty else type(parameter.default)
    if parameter.annotation is parameter.empty:
        allowed: list[object] = [float if implied is int else implied]  # `slope=1` may well be called with 0.5
    else:
        try:
            allowed = list(_classes(parameter.annotation, names))
        except (NameError, AttributeError, SyntaxError, TypeError):  # text that only a type checker can read
            allowed = [implied]
    kind = next((each for each in _KINDS if each in allowed), None)
    if kind is None or parameter.default is None:
        raise DefinitionError(f"{title}: {parameter.name} must be a tensor or a number; close over anything else")
    return kind.__name__


def _classes(annotation: object, names: Mapping[str, object]) -> Iterator[object]:
    """Those that an annotation allows, with `torch.Tensor` for every sort of tensor."""
    # This evaluates text and strips `Annotated`. It is given one annotation, so that a bad one spoils only itself.
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    hint = typing.get_type_hints(holder, globalns={}, localns=names)["hint"]
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        yield from map(type, members)
    elif origin in (typing.Union, types.UnionType):
        for member in members:
            yield from _classes(member, names)
    elif isinstance(hint, type(torch.FloatTensor)) or (isinstance(hint, type) and issubclass(hint, torch.Tensor)):
        yield torch.Tensor
    elif meanings := _stands_for(hint):
        for meaning in meanings:
            yield from _classes(meaning, names)
    else:
        yield hint


def _stands_for(hint: object) -> list[object]:
    """What is behind a `NewType`, a `type` alias, a `TypeVar` or one of jaxtyping's arrays."""
    behind = (getattr(hint, name, None) for name in ("__supertype__", "__value__", "__bound__", "array_type"))
    return [*filter(None, behind), *getattr(hint, "__constraints__", ())]
