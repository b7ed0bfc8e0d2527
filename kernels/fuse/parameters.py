"""Tells which parameters of a fused function are tensors, and which are numbers."""

import inspect
from collections.abc import Callable

import torch

from autotune import DefinitionError, allowed_types

# The ops' outputs, arguments and callbacks use these.
_RESERVED = ("out", "grad_out", "wanted", "needs", "shapes", "strides")
# A union is of the first kind that it allows.
_KINDS = (torch.Tensor, float, int, bool)


def parameters_of(function: Callable[..., object], title: str) -> list[inspect.Parameter]:
    """Each annotated with its kind, as text: `Tensor`, `float`, `int` or `bool`."""
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        raise DefinitionError(f"{title} has no signature to read; wrap it in a lambda") from None
    return [each.replace(annotation=_kind(each, function, title)) for each in declared]


def _kind(parameter: inspect.Parameter, function: Callable[..., object], title: str) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD, parameter.POSITIONAL_ONLY):
        raise DefinitionError(f"{title}: every argument of a fused function needs a name, unlike {parameter}")
    if parameter.name in _RESERVED:
        raise DefinitionError(f"{title}: an argument of a fused function cannot be called {parameter.name!r}")
    implied = torch.Tensor if parameter.default is parameter.empty else type(parameter.default)
    if parameter.annotation is parameter.empty:
        allowed: list[object] = [float if implied is int else implied]  # `slope=1` may well be called with 0.5
    else:
        allowed = [*(allowed_types(parameter.annotation, function) or [implied])]
    kind = next((each for each in _KINDS if each in allowed), None)
    if kind is None or parameter.default is None:
        raise DefinitionError(f"{title}: {parameter.name} must be a tensor or a number; close over anything else")
    return kind.__name__
