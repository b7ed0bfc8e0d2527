"""Finds patterns in the helper functions of a forward that cannot be traced itself, as attention seldom can."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from ..runtime.codegen import GUARD_FAILED
from . import declarations
from .declarations import Pattern
from .lowering import MAX_VARIANTS, Variant, lower
from .module_tracer import likely_arguments, trace_helper
from .patterns import replace_patterns


def patterns_in(helper: FunctionType) -> tuple[str, ...]:
    """The names of those that it computes when its required arguments are tensors."""
    return _patterns_in(helper, declarations.patterns())


@lru_cache(maxsize=1024)
def _patterns_in(helper: FunctionType, declared: tuple[Pattern, ...]) -> tuple[str, ...]:
    trace = trace_helper(helper, *likely_arguments(inspect.signature(helper, follow_wrapped=False), rank=4))
    return tuple(call.meta["pattern"] for call in replace_patterns(trace, fuses=False))


@lru_cache(maxsize=1024)
def with_patterns(helper: FunctionType) -> Callable[..., Any]:
    """What to call in its place."""
    variants: list[Variant] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        for variant in variants:
            if (result := variant(helper, args, kwargs)) is not GUARD_FAILED:
                return result
        if len(variants) < MAX_VARIANTS:
            trace = trace_helper(helper, args, kwargs)
            replace_patterns(trace, fuses=False)
            variants.append(variant := lower(trace, [], "helper", "self(*args, **kwargs)"))
            trace.release_tensors()
            if (result := variant(helper, args, kwargs)) is not GUARD_FAILED:
                return result
        return helper(*args, **kwargs)

    return call
