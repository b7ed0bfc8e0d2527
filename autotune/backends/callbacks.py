"""TileLang lets a program register functions that rewrite generated code or compile it. They are part of a binary."""

from __future__ import annotations

import sys
import uuid
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from .request import Request

_REWRITING = {"cuda": ("cuda_postproc", "c_host_postproc"), "cpu": ("c_host_postproc",)}
_THIS_PROCESS = uuid.uuid4().hex


def _registered(name: str) -> Any:
    ffi = sys.modules.get("tvm_ffi")  # nothing can be registered without it
    return ffi and ffi.get_global_func(f"tilelang_callback_{name}", allow_missing=True)


def rewrite_code(kind: str) -> bool:
    return any(map(_registered, _REWRITING[kind]))


def identity(request: Request) -> list[str]:
    """Empty unless a callback is registered."""
    marks = [_own_compiler(request.device.kind)]
    if rewrite_code(request.device.kind):
        from .building import rewritten

        marks.append(rewritten(request))
    return [mark for mark in marks if mark]


def _own_compiler(kind: str) -> str | None:
    """If TileLang's call of nvcc has been replaced, a mark that no other process has: nothing tells what it does."""
    stock = sys.modules.get("tilelang.cuda.backend")
    if kind != "cuda" or stock is None:
        return None
    return (
        None
        if _code_of(_registered("cuda_compile")) is stock.tilelang_callback_cuda_compile.__code__
        else _THIS_PROCESS
    )


def _code_of(callback: Any) -> CodeType | None:
    """A registered function cannot be unwrapped, so it is called, and stopped before its first line."""
    found: list[CodeType] = []

    def stop(frame: FrameType, event: str, argument: Any) -> None:
        found.append(frame.f_code)
        raise LookupError

    tracer = sys.gettrace()
    with suppress(Exception):
        try:
            sys.settrace(stop)
            callback("", None, None)
        finally:
            sys.settrace(tracer)
    return found[0] if found else None
