"""Runs the code that a manifest's `imports` or the flag `--import` names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ..checking import switches
from ..core.errors import ArgumentError
from ..definition import registry
from ..definition.op import Op, OpFunction
from .origin import import_file, import_from_script

_before_imports: dict[str, Any] = {}  # the switches that some file has changed
_left_by_file: WeakKeyDictionary[Op, dict[str, Any]] = WeakKeyDictionary()


def import_ops(name: str, folder: Path) -> ModuleType | None:
    """`name` is a file or a module, either with `:op` to run only what defines that op, or a folder to import from."""
    source, _, part = name.rpartition(":")
    if not source or not part.isidentifier():
        source, part = name, ""
    is_path = source.endswith(".py") or "/" in source
    if is_path and (folder / source).is_dir():
        _add_to_path(folder / source)
        return None
    if is_path and not (folder / source).is_file():
        raise ArgumentError(f"there is no {'folder' if source.endswith('/') else 'file'} {folder / source} to import")
    try:
        with _noting_switches():
            if is_path and part:
                return import_from_script(folder / source, part)
            if is_path:
                return import_file(folder / source)
            _add_to_path(folder)
            return _import_module(source, part)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(source).stem in frame.filename]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        hint = "; move the op to a file of its own, and import that" if part and frames else ""
        raise ArgumentError(f"importing {name} failed{place}: {type(error).__name__}: {error}{hint}") from None


def load_op(name: str, *imports: str) -> OpFunction[...]:
    """The op of this name, once the files or modules have been run as a manifest's `imports` are.

    With no `imports`, it is a built-in op, backward ones included, or one that this process has defined. It may
    also be a function of theirs with `@autotune.tuned`.
    """
    for module in [import_ops(each, Path()) for each in imports]:
        if hasattr(found := getattr(module, name, None), "jit_impl") and hasattr(found, "with_config"):
            return found  # type: ignore[return-value]
    return registry.find(name).function


def switches_for(op: Op) -> dict[str, Any]:
    """How PyTorch is set up for the op's reference: as its file has left it, or else as this process has it."""
    return {} if registry.is_built_in(op) else _left_by_file.get(op) or switches.read()


@contextmanager
def _noting_switches() -> Iterator[None]:
    """A file that turns on TF32, say, must not change the references of the files that are imported after it."""
    known, now = set(registry.own_ops()), switches.read()
    switches.write(start := now | _before_imports)
    try:
        yield
    finally:
        left = switches.read()
        _left_by_file.update((op, left) for op in registry.own_ops() if op not in known and op not in _left_by_file)
        changed = {name: value for name, value in left.items() if value != start[name]}
        _before_imports.update({name: start[name] for name in changed})
        switches.write(now | changed)


def _add_to_path(folder: Path) -> None:
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))


def _import_module(module: str, part: str) -> ModuleType:
    if not part:
        return importlib.import_module(module)
    if (spec := importlib.util.find_spec(module)) and spec.origin:
        return import_from_script(Path(spec.origin), part, spec.parent or "")
    raise ModuleNotFoundError(f"No module named {module!r}")
