"""`autotune.fuse`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import autotune

from ..pointwise.activations import ACTIVATIONS
from .linear import FusedLinear
from .pointwise import Fused
from .tracing import Trace, trace


def fuse(function: Callable[..., Tensor] | None = None, /, *, name: str | None = None) -> Callable[..., Any]:
    """Make a pointwise function one tuned kernel, with one more for its backward. It also serves as a decorator.

    Arguments that are annotated as numbers, or default to one, are given to the kernel at run time. `name` is its name
    in manifests: by default the function's, or `fused_` and the function's where a built-in op has that.
    The function may begin with `F.linear`, once or twice on one input. The rest is then that product's epilogue.

    >>> hard_swish = fuse(lambda x: x * torch.clamp(x + 3, 0, 6) / 6, name="hard_swish")
    """
    if function is None:
        return partial(fuse, name=name)
    if not callable(function):
        raise autotune.ArgumentError(f"fuse needs a function, not {function!r}")
    title = getattr(function, "__name__", type(function).__name__)
    traced = trace(function, title)
    if name is None:
        if inspect.isfunction(function) and title.isidentifier() and title.isascii():
            # An activation is what people fuse most, and their manifests and winners go by its plain name.
            name = f"fused_{title}" if title in autotune.ops.__all__ and title not in ACTIVATIONS else title
        else:
            name = f"fused_{traced.variant[:8]}"
    return _declared(function, name, traced).op


def _declared(function: Callable[..., Tensor], name: str, traced: Trace) -> Fused:
    kind = FusedLinear if any(step[0] == "linear" for step in traced.formula.steps) else Fused
    return kind(function, name, traced, partial(_declared, function, name))
