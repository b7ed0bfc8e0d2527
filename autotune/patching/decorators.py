"""Reaches a forward under decorators that cannot be traced, such as one that checkpoints it.

The decorators run as they were written, in copies whose closures lead to our forward in place of the innermost.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import CellType, FunctionType
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module

from ..core.torch_private import dynamo_callback
from . import bytecode
from .functions import cell_contents, replica_of
from .module_tracer import is_generated


def innermost(forward: Any) -> Any:
    """The function itself, unless each wrapper has the next in its closure."""
    while is_generated(forward):
        forward = forward.__wrapped__
    inner = getattr(forward, "__wrapped__", None)
    if type(forward) is not FunctionType or type(inner) is not FunctionType or is_generated(inner):
        return forward
    return innermost(inner) if any(cell_contents(cell) is inner for cell in forward.__closure__ or ()) else forward


def redecorated(original: type[Module], inner: Callable[..., Any], outermost: CellType) -> Callable[..., Any]:
    """A forward that runs the decorators of `original` around `inner`. `outermost` will hold the class's forward."""
    known, compiling, callback = original.forward, is_compiling, dynamo_callback  # it gets other globals

    @lru_cache(maxsize=16)
    def answering(wrapper: Any) -> Any:
        """A wrapper that asks whether it is its class's forward must get the answer that it got before."""
        if type(wrapper) is not FunctionType or not bytecode.reads_own_forward(wrapper.__code__):
            return wrapper
        return _with_cell(wrapper, wrapper, outermost)

    inner.__code__ = inner.__code__.replace(co_posonlyargcount=0)  # a decorator may pass `self` by its name
    as_written = answering(known)
    traced = _around(as_written, known.__wrapped__, inner)  # type: ignore[attr-defined]

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if original.forward is not known:
            return (original.forward if compiling() else answering(original.forward))(self, *args, **kwargs)
        return (as_written if compiling() or callback() else traced)(self, *args, **kwargs)

    return forward


def _around(wrapper: FunctionType, wrapped: Any, inner: Callable[..., Any]) -> FunctionType:
    call = inner if innermost(wrapped) is wrapped else _around(wrapped, wrapped.__wrapped__, inner)
    return _with_cell(wrapper, wrapped, CellType(replica_of(wrapped, {}, call)))


def _with_cell(function: FunctionType, held: Any, cell: CellType) -> FunctionType:
    """A copy, which has this cell in place of those that hold `held`."""
    cells = tuple(cell if cell_contents(each) is held else each for each in function.__closure__ or ())
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
