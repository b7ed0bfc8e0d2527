"""What takes the place of a reference or of a tolerance: the body of an op that has none, and `compare=`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from ..core.errors import DefinitionError, UnsupportedError

Tensors = Mapping[str, torch.Tensor]
Comparison = Callable[[Tensors, Tensors, Mapping[str, Any]], str | None]
"""Takes a kernel's results, those that it should give, and the call's arguments. Says how they differ, or None."""


def as_comparison(function: Callable[..., Any] | None) -> Comparison | None:
    if function is not None and not callable(function):
        raise DefinitionError(f"compare must be a function of the actual and the expected results, not {function!r}")
    return function and functools.partial(_compare_with, function)


def _compare_with(
    function: Callable[..., Any], actual: Tensors, expected: Tensors, values: Mapping[str, Any]
) -> str | None:
    named = {}
    with suppress(ValueError):  # a built-in function may have no signature
        named = {name: values[name] for name in [*inspect.signature(function).parameters][2:] if name in values}
    pair = [tuple(results[name] for name in expected) for results in (actual, expected)]
    return verdict_of(functools.partial(function, *(each[0] if len(each) == 1 else each for each in pair), **named))


def verdict_of(check: Callable[[], Any], name: str = "compare") -> str | None:
    """A check fails by giving false or by an assertion."""
    try:
        verdict = check()
    except AssertionError as error:
        return f"{name} failed: {' '.join(str(error).split()) or 'on an assertion'}"
    with suppress(TypeError, ValueError, RuntimeError):  # it returns something else, such as None or a report
        if (answer := torch.as_tensor(verdict)).dtype == torch.bool and not answer.all():
            return f"{name} gave False"
    return None


def without_values(name: str, body: Callable[..., Any]) -> Callable[..., Any]:
    """The body of an op that has no reference tells shapes, and what it returns must never reach a caller."""

    @functools.wraps(body)
    def describe(*args: Any, **kwargs: Any) -> Any:
        if not all(each.is_meta for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)):
            raise UnsupportedError(f"{name} has no reference, so PyTorch cannot serve this call")
        return body(*args, **kwargs)

    return describe
