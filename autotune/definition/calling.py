"""An op's callbacks ask for what they need by parameter name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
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


def with_facts(function: Callable[..., Any], facts: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], Any]:
    """`call_by_name` on the facts and some knobs, for a rule that is asked about each config of a space."""
    parameters = parameters_of(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    names = [each.name for each in parameters]
    plain = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    needed = {each.name for each in plain if each.default is each.empty} - facts.keys()
    bound = partial(function, **{name: value for name, value in facts.items() if takes_all or name in names})

    def call(knobs: Mapping[str, Any]) -> Any:
        if not knobs.keys() >= needed:
            return call_by_name(function, {**facts, **knobs})  # which says what is missing
        return bound(**knobs) if takes_all else bound(**{name: knobs[name] for name in names if name in knobs})

    return call


def evaluate(declared: Any, offered: Mapping[str, Any]) -> Any:
    """The value of something that may be declared as a constant or as a callback."""
    return call_by_name(declared, offered) if callable(declared) else declared
