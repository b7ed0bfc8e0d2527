"""Calls an op for code that was written for PyTorch, which may take arguments that the op refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.errors import ArgumentError, UnsupportedError
from ..runtime import settings
from ..runtime.watching import count_torch_call, is_left_to_torch


def attempt(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """None if the op refuses the arguments. PyTorch may take them, and otherwise raises what it always did."""
    try:
        return run(*args, **kwargs)
    except (ArgumentError, UnsupportedError, TypeError):
        if not settings.current().allow_torch:
            raise
        return None


def call_op(op: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `attempt`, which is written out to save a call."""
    if args and is_left_to_torch(op, args[0]):
        return function(*args, **kwargs)
    try:
        return op(*args, **kwargs)
    except (ArgumentError, UnsupportedError, TypeError):
        if not settings.current().allow_torch:
            raise
    count_torch_call()
    return function(*args, **kwargs)
