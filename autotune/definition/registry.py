"""The ops that exist, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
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


def own_ops() -> list[Op]:
    return list(_ops.values())


def all_ops() -> list[Op]:
    return _with_built_in(_ops)


def _with_built_in(own: Mapping[str, Op]) -> list[Op]:
    """A user's op hides the built-in one of its name, so that a release can add ops without breaking a program."""
    return [*(op for name, op in built_in().items() if name not in own), *own.values()]


class _Names(Mapping[str, Op]):
    """Defining the built-in ops takes most of a second, so that waits for a name which is not a user's."""

    def __init__(self) -> None:
        self._ops = dict(_ops)
        self._own = _by_name(self._ops.values())

    @cached_property
    def _all(self) -> dict[str, Op]:
        return _by_name(_with_built_in(self._ops))

    def __getitem__(self, name: str) -> Op:
        return self._own[name] if name in self._own else self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


def _by_name(ops: Iterable[Op]) -> dict[str, Op]:
    return {name: op for op in ops for name in (op.name, *op.aliases)}


def names() -> Mapping[str, Op]:
    """The ops that exist now, by their names and aliases."""
    return _Names()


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
