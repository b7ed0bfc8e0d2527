"""The ops that exist, by name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..core.errors import ArgumentError, suggest
from .families import BUILT_IN, import_ops
from .op import Op

_built_in: dict[str, Op] = {}
_ops: dict[str, Op] = {}  # the user's own
_winner_folders: dict[str, list[Path]] = {}  # by op. Two libraries may use one name, and both keep their winners.


def register(op: Op) -> None:
    """A later definition replaces an earlier one, as when a file is imported again."""
    (_built_in if is_built_in(op) else _ops)[op.name] = op
    if op.winners and op.winners not in _winner_folders.setdefault(op.name, []):
        _winner_folders[op.name].append(op.winners)


def winner_folders(name: str | None = None) -> list[Path]:
    """What the ops of this name, or all ops, have declared as `winners`."""
    if name is not None:
        return list(_winner_folders.get(name, ()))
    return list(dict.fromkeys(folder for folders in _winner_folders.values() for folder in folders))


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
