"""An auto-tuner for TileLang kernels: tune the workloads in a manifest, then call the ops from PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .home import let_tilelang_import as _let_tilelang_import

if TYPE_CHECKING:
    from autotune_kernels.pointwise.fuse import fuse

    from . import nn, ops
    from .decorator import op
    from .definition.template import Template
    from .errors import (
        ArgumentError,
        AutotuneError,
        AutotuneWarning,
        BuildError,
        DefinitionError,
        ManifestError,
        NotTunedError,
        UnsupportedError,
    )
    from .patching.patch import patch
    from .recording.api import record
    from .runtime.dispatch import stats
    from .runtime.entry import explain
    from .runtime.settings import configure
    from .tuning.api import tune
    from .workload import TensorSpec

__all__ = [
    "ArgumentError",
    "AutotuneError",
    "AutotuneWarning",
    "BuildError",
    "DefinitionError",
    "ManifestError",
    "NotTunedError",
    "Template",
    "TensorSpec",
    "UnsupportedError",
    "configure",
    "explain",
    "fuse",
    "nn",
    "op",
    "ops",
    "patch",
    "record",
    "stats",
    "tune",
]

_let_tilelang_import()  # now, since a file of ops imports TileLang for itself

# Imported on first use: the command line starts its workers before it pays for PyTorch, and a program that only
# calls ops never loads the tuner.
_HOMES = {
    "Template": "definition.template",
    "TensorSpec": "workload",
    "configure": "runtime.settings",
    "explain": "runtime.entry",
    "op": "decorator",
    "patch": "patching.patch",
    "record": "recording.api",
    "stats": "runtime.dispatch",
    "tune": "tuning.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    if name in ("nn", "ops"):
        return importlib.import_module(f".{name}", __name__)
    home = "autotune_kernels.pointwise.fuse" if name == "fuse" else f".{_HOMES.get(name, 'errors')}"
    value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
