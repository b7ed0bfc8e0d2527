"""An op's function has two variants, which differ from it only on a miss: `.tuning` tunes, and `.nowait` never waits.

The ops that a `.nowait` call leads to, in its route or in its backward pass, must not wait either. A context variable
would cost every warm call. So its generated functions have `NOWAIT` among their globals, and a miss looks up the stack.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from ..core import torch_private

NOWAIT = "_autotune_nowait"
OPERATOR = "operator"
"""Its value in both passes of an op's `torch.library` operator. Elsewhere it is True or False."""

has_compiled_nowait = threading.Event()
"""A graph holds one operator for all variants. So once it may hold a `.nowait` call, no call of an operator waits."""


def is_nowait() -> bool:
    """Whether this thread is inside a `.nowait` call, or inside the backward pass of one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        mark = frame.f_globals.get(NOWAIT)
        if mark is True or (mark == OPERATOR and has_compiled_nowait.is_set()):
            return True
        frame = frame.f_back
    return False


@torch_private.constant_when_traced
def _autotune_note_nowait() -> bool:
    has_compiled_nowait.set()
    return True


def call_traced(call: Callable[..., Any], *arguments: Any) -> Any:
    """What `.nowait` does under a tracer or a mode."""
    if torch.compiler.is_dynamo_compiling():
        _autotune_note_nowait()
    return call(*arguments)


def of_route(variant: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """That variant of what a route has returned: an op, a wrapper that has the attribute, or a `partial` over ops."""
    if torch.compiler.is_dynamo_compiling():  # a graph holds the same for all variants
        if variant == "nowait":
            _autotune_note_nowait()
        return function
    if isinstance(function, partial):
        given = (getattr(each, variant, each) if hasattr(each, "dispatcher") else each for each in function.args)
        return partial(getattr(function.func, variant, function.func), *given, **function.keywords)
    return getattr(function, variant, function)
