"""An op's function has two variants, which differ from it only on a miss: `.tuning` tunes, and `.nowait` never waits.

The ops that a `.nowait` call leads to, in its route or in its backward pass, must not wait either. A context variable
would cost every warm call. So its generated functions have `NOWAIT` among their globals, and a miss looks up the stack.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

NOWAIT = "_autotune_nowait"


def is_nowait() -> bool:
    """Whether this thread is inside a `.nowait` call, or inside the backward pass of one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get(NOWAIT):
        frame = frame.f_back
    return frame is not None


def of_route(variant: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """That variant of what a route has returned: an op, a wrapper that has the attribute, or a `partial` over ops."""
    if torch.compiler.is_dynamo_compiling():  # a graph holds the same for all variants
        return function
    if isinstance(function, partial):
        given = (getattr(each, variant) if hasattr(each, "dispatcher") else each for each in function.args)
        return partial(getattr(function.func, variant, function.func), *given, **function.keywords)
    return getattr(function, variant, function)
