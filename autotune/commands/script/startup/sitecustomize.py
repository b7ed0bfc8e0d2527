"""Python runs this at its start when `hooks.after_import` has put this folder on PYTHONPATH.

That may be any Python 3.7 or later that the script starts, with or without autotune, so this imports nothing of ours.
"""

from __future__ import annotations

import importlib
import os
import sys
from contextvars import ContextVar

TYPE_CHECKING = False  # importing `typing` would slow every process's start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_hooks = [entry.split("=") for entry in os.environ.get("AUTOTUNE_AFTER_IMPORT", "").split()]
_imported: set[str] = set()
_nested = ContextVar("nested", default=False)


class _Finder:
    """Watches the libraries, and our own modules: one that is half imported could not be used by a hook."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not any(name == library or name.startswith("autotune") for library, _ in _hooks):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = spec.loader and _Loader(spec)
                spec.loader = loader
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        was_nested = _nested.get()
        _nested.set(True)
        try:
            self._loader.exec_module(module)
            _imported.add(self._spec.name)
            if not was_nested:
                _call_hooks()
        finally:
            _nested.set(was_nested)


def _call_hooks() -> None:
    from importlib.util import find_spec

    while any(library in _imported for library, _ in _hooks):
        hook = next(hook for hook in _hooks if hook[0] in _imported)
        _hooks.remove(hook)
        module, name = hook[1].split(":")
        if "AUTOTUNE_WORKER_TEMP" in os.environ:
            continue
        if (ours := find_spec("autotune")) is None:
            print(f"warning: autotune is not installed for {sys.executable}, which runs without it", file=sys.stderr)
        elif ours.submodule_search_locations is None:
            sys.exit(f"error: {ours.origin} hides the package autotune; give that file another name")
        else:
            getattr(importlib.import_module(module), name)()


def _step_aside() -> None:
    """Leaves the path as the script would have had it, and runs the `sitecustomize` that this one hides."""
    from importlib.machinery import PathFinder

    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _step_aside()
