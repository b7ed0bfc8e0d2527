"""The ops that exist, by name."""

from __future__ import annotations

from typing import Any

from ..core.errors import ArgumentError, suggest
from .families import BUILT_IN, import_ops
from .op import Op

_built_in: dict[str, Op] = {}
_ops: dict[str, Op] = {}  # the user's own


def register(op: Op) -> None:
    """A later definition replaces an earlier one, as when a file is imported again."""
    (_built_in if is_built_in(op) else _ops)[op.name] = op


def is_built_in(op: Op) -> bool:
    return op.origin == BUILT_IN


def built_in() -> dict[str, Op]:
    import_ops()
    return _built_in


def all_ops() -> list[Op]:
    """A user's op hides the built-in one of its name, so that a release can add ops without breaking a program."""
    return [*(op for name, op in built_in().items() if name not in _ops), *_ops.values()]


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
