"""TileLang lets a program register functions that rewrite generated code or compile it. They are part of a binary."""

from __future__ import annotations

import sys
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from .program import Program

_REWRITING = {"cuda": ("cuda_postproc", "c_host_postproc"), "cpu": ("c_host_postproc",)}
_THIS_PROCESS = uuid.uuid4().hex


def _if_imported(module: str, name: str) -> Any:
    """None too while another thread is still importing it, as one that loads a kernel in the background does."""
    return getattr(sys.modules.get(module), name, None)


def _registered(name: str) -> Any:
    find = _if_imported("tvm_ffi", "get_global_func")  # nothing can be registered without it
    return find and find(f"tilelang_callback_{name}", allow_missing=True)


def rewrite_code(kind: str) -> bool:
    return any(map(_registered, _REWRITING[kind]))


def are_registered(kind: str) -> bool:
    return rewrite_code(kind) or _own_compiler(kind) is not None


def identity(kind: str, get_program: Callable[[], Program]) -> list[str]:
    """Empty unless a callback is registered. Only then is the program needed."""
    marks = [_own_compiler(kind)]
    if rewrite_code(kind):
        from .lowering import rewritten

        marks.append(rewritten(get_program()))
    return [mark for mark in marks if mark]


def _own_compiler(kind: str) -> str | None:
    """If TileLang's call of nvcc has been replaced, a mark that no other process has: nothing tells what it does."""
    stock = _if_imported("tilelang.cuda.backend", "tilelang_callback_cuda_compile")
    if kind != "cuda" or stock is None:
        return None
    is_stock = _runs(_registered("cuda_compile"), stock.__code__)
    return None if is_stock else _THIS_PROCESS


def _runs(callback: Any, stock: CodeType) -> bool:
    """A registered function cannot be unwrapped, so it is called, and stopped before its first line.

    An exception that passes through tvm-ffi costs a second, so TileLang's own is sent to its last line instead.
    """
    seen: list[CodeType] = []

    def stop(frame: FrameType, event: str, argument: Any) -> Any:
        values = (each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value]))
        if not any(isinstance(each, str) and each == _THIS_PROCESS for each in values):
            return None  # a finalizer, say
        seen.append(frame.f_code)
        if frame.f_code is not stock:
            raise LookupError
        if event == "line":
            frame.f_locals["binary"] = None  # which it returns
            frame.f_lineno = max(line or 0 for *_, line in stock.co_lines())  # type: ignore[misc]
            sys.settrace(None)
        return stop

    sys.modules["tvm_ffi"].Array([_THIS_PROCESS, None])  # a thread's first use of each type runs Python code too
    tracer = sys.gettrace()
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the locals that the jump leaves unset
        try:
            sys.settrace(stop)
            callback(_THIS_PROCESS, None, None)
        finally:
            sys.settrace(tracer)
    return seen[:1] == [stock]
