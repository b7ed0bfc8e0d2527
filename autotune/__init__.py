"""An auto-tuner for TileLang kernels: tune the workloads in a manifest, then call the ops from PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .core.home import let_tilelang_import as _let_tilelang_import

if TYPE_CHECKING:
    from autotune_kernels.fuse import fuse

    from . import nn, ops, watching
    from .commands.record.api import record
    from .commands.tune import tune
    from .core.device import Device
    from .core.errors import (
        ArgumentError,
        AutotuneError,
        AutotuneWarning,
        BuildError,
        DefinitionError,
        ManifestError,
        NotTunedError,
        UnsupportedError,
    )
    from .core.workload import TensorSpec, Workload
    from .definition.annotations import allowed_types
    from .definition.template import Template
    from .dropin.decorator import tuned
    from .dropin.patch import patch_tilelang
    from .manifest.imports import load_op
    from .patching.declarations import (
        Fusion,
        Layer,
        Pattern,
        Step,
        register_function,
        register_fusion,
        register_layer,
        register_loss,
        register_pattern,
    )
    from .patching.patch import patch, unpatch
    from .runtime.decorator import op
    from .runtime.dispatch import stats, wait
    from .runtime.entry import explain
    from .runtime.settings import configure

__all__ = [
    "ArgumentError",
    "AutotuneError",
    "AutotuneWarning",
    "BuildError",
    "DefinitionError",
    "Device",
    "Fusion",
    "Layer",
    "ManifestError",
    "NotTunedError",
    "Pattern",
    "Step",
    "Template",
    "TensorSpec",
    "UnsupportedError",
    "Workload",
    "allowed_types",
    "configure",
    "explain",
    "fuse",
    "load_op",
    "nn",
    "op",
    "ops",
    "patch",
    "patch_tilelang",
    "record",
    "register_function",
    "register_fusion",
    "register_layer",
    "register_loss",
    "register_pattern",
    "stats",
    "tune",
    "tuned",
    "unpatch",
    "wait",
    "watching",
]

_let_tilelang_import()  # now, since a file of ops imports TileLang for itself

# Imported on first use: the command line starts its workers before it pays for PyTorch, and a program that only
# calls ops never loads the tuner.
_HOMES = {
    "Device": "core.device",
    "Fusion": "patching.declarations",
    "Layer": "patching.declarations",
    "Pattern": "patching.declarations",
    "Step": "patching.declarations",
    "Template": "definition.template",
    "TensorSpec": "core.workload",
    "Workload": "core.workload",
    "allowed_types": "definition.annotations",
    "configure": "runtime.settings",
    "explain": "runtime.entry",
    "load_op": "manifest.imports",
    "op": "runtime.decorator",
    "patch": "patching.patch",
    "patch_tilelang": "dropin.patch",
    "record": "commands.record.api",
    "register_function": "patching.declarations",
    "register_fusion": "patching.declarations",
    "register_layer": "patching.declarations",
    "register_loss": "patching.declarations",
    "register_pattern": "patching.declarations",
    "stats": "runtime.dispatch",
    "tune": "commands.tune",
    "tuned": "dropin.decorator",
    "unpatch": "patching.patch",
    "wait": "runtime.dispatch",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    if name in ("nn", "ops", "watching"):
        return importlib.import_module(f".{name}", __name__)
    home = "autotune_kernels.fuse" if name == "fuse" else f".{_HOMES.get(name, 'core.errors')}"
    value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
