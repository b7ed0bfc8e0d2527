"""The ops that exist, by name."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import ArgumentError, DefinitionError, suggest
from .op import Op

BUILT_IN = "autotune_kernels"
_ops: dict[str, Op] = {}


def register(op: Op) -> None:
    """A later definition replaces an earlier one, as when a file is imported again. Built-in names are kept."""
    if not _is_built_in(op):
        for name in (op.name, *op.aliases):
            if (taken := names().get(name)) and _is_built_in(taken):
                raise DefinitionError(f"{name!r} is a built-in op; give yours another name with name=")
    _ops[op.name] = op


def _is_built_in(op: Op) -> bool:
    return op.reference.__module__.partition(".")[0] == BUILT_IN


def all_ops() -> list[Op]:
    importlib.import_module(BUILT_IN)
    return list(_ops.values())


def names() -> dict[str, Op]:
    return {name: op for op in all_ops() for name in (op.name, *op.aliases)}


def find(name: str) -> Op:
    known = names()
    if name not in known:
        raise ArgumentError(f"unknown op {name!r}; {suggest(name, known)}")
    return known[name]


def definition_of(function: Any) -> Op:
    """The `Op` behind what `@autotune.op` returned."""
    op = getattr(function, "definition", None)
    if not isinstance(op, Op):
        raise ArgumentError(f"{function!r} is not an op made by @autotune.op")
    return op
