"""An op's callbacks ask for what they need by parameter name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from ..core.errors import DefinitionError


@lru_cache(maxsize=1024)
def parameters_of(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(function).parameters.values())


def call_by_name(function: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Call `function` with those of `offered` that it names."""
    chosen: dict[str, Any] = {}
    for parameter in parameters_of(function):
        if parameter.kind is parameter.VAR_KEYWORD:
            return function(**offered)
        if parameter.name in offered:
            chosen[parameter.name] = offered[parameter.name]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise DefinitionError(
                f"{getattr(function, '__qualname__', function)} asks for {parameter.name!r}, "
                f"but only these exist: {', '.join(offered)}"
            )
    return function(**chosen)


def evaluate(declared: Any, offered: Mapping[str, Any]) -> Any:
    """The value of something that may be declared as a constant or as a callback."""
    return call_by_name(declared, offered) if callable(declared) else declared
