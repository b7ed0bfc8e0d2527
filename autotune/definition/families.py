"""Finds the built-in families of ops. A family is a folder of `kernels/` that has a `definition.py`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.errors import DefinitionError

BUILT_IN = "autotune_kernels"


def _having(file: str) -> Iterator[str]:
    folder = Path(importlib.import_module(BUILT_IN).__path__[0])
    return (f"{BUILT_IN}.{path.parent.name}" for path in sorted(folder.glob(f"*/{file}")))


def _exports(modules: Iterator[ModuleType]) -> dict[str, Any]:
    exports: dict[str, Any] = {}
    for module in modules:
        if not hasattr(module, "__all__"):
            file = module.__file__ or Path(module.__path__[0], "__init__.py")  # a folder without one has no file
            raise DefinitionError(f"{file} must list in `__all__` the names that its family makes public")
        exports |= {name: getattr(module, name) for name in module.__all__}
    return exports


@cache
def import_ops() -> dict[str, Any]:
    """What each family's `__init__.py` exports."""
    return _exports(map(importlib.import_module, _having("definition.py")))


@cache
def import_layers() -> dict[str, Any]:
    """What each family's `layers.py` exports."""
    return _exports(importlib.import_module(f"{family}.layers") for family in _having("layers.py"))
