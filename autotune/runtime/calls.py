"""Follows a call through routes and autocast to the op and the arguments that a kernel would get. Nothing is run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..core import torch_private
from ..core.errors import ArgumentError, UnsupportedError
from ..definition.calling import call_by_name
from ..definition.op import Op
from . import misses
from .autocast import call_with_casts

Result = TypeVar("Result")

_MOST_ROUTES = 8


def tuner(op: Op) -> Callable[..., Any]:
    def tune(*args: Any, **kwargs: Any) -> Any:
        """Tune this call of the op on its own tensors, which stay unchanged, and store the winner.

        After the op's arguments come the options: `trials`, `seed`, `sampler`, `early_stop`, `warm_start`,
        `time_limit`, `timeout`, `build_timeout`, `jobs`, `force` and `progress`. Where the op has an argument of such
        a name, the option is written with an underscore, as `_trials`. The result has `config`, `time_us` and `trials`.
        """
        return misses.handler().tune_call(op, args, kwargs)

    return tune


def routed(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Op, list[Any]]:
    """The op that serves the call, and its arguments in order."""
    for _ in range(_MOST_ROUTES):
        try:
            bound = op.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{op.name}: {error}") from None
        bound.apply_defaults()
        own = {name: bound.arguments[name] for name in op.names}
        if op.route is None or (route := call_by_name(op.route, bound.arguments)) is None:
            return op, list(own.values())
        function, args, kwargs = route[0], (), route[1]
        if hasattr(function, "definition"):
            op = function.definition
        else:  # it wraps this op, and is given the arguments with which it will call it
            kwargs = {name: kwargs.get(name, value) for name, value in own.items()}
    raise UnsupportedError(f"the route of {op.name} gives this call to no kernel")


def as_cast(op: Op, function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    """Calls `function` with the arguments as autocast leaves them."""
    if op.autocast != "keep" and torch_private.is_any_autocast_enabled():
        return call_with_casts(op, function, *arguments)
    return function(*arguments)
