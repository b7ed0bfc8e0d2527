"""Finds the built-in families of ops. A family is a folder of `kernels/` that has a `definition.py`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

BUILT_IN = "autotune_kernels"


def _having(file: str) -> Iterator[str]:
    folder = Path(importlib.import_module(BUILT_IN).__path__[0])
    return (f"{BUILT_IN}.{path.parent.name}" for path in sorted(folder.glob(f"*/{file}")))


def _exports(modules: Iterator[ModuleType]) -> dict[str, Any]:
    return {name: getattr(module, name) for module in modules for name in module.__all__}


@cache
def import_ops() -> dict[str, Any]:
    """What each family's `__init__.py` exports."""
    return _exports(map(importlib.import_module, _having("definition.py")))


@cache
def import_layers() -> dict[str, Any]:
    """What each family's `layers.py` exports."""
    return _exports(importlib.import_module(f"{family}.layers") for family in _having("layers.py"))
