"""Has a function of ours called in every Python process that a command starts, however deep."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

_HOOKS = "AUTOTUNE_AFTER_IMPORT"  # read by startup/sitecustomize.py
_STARTUP = str(Path(__file__).with_name("startup"))


def after_import(library: str, function: str, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`environment`, for processes that are to call `function`, given as `module:name`, once they import `library`.

    The call comes before the script's `import` statement returns, and never in the middle of importing a module of
    ours. A process that does not import the library pays nothing, and our own workers are left alone.
    """
    hooks = [*environment.get(_HOOKS, "").split(), f"{library}={function}"]
    path = [_STARTUP, *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, _HOOKS: " ".join(dict.fromkeys(hooks)), "PYTHONPATH": os.pathsep.join(path)}


def finding_models(patch: bool, environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`environment`, for processes that are to use `models.py`, and with `patch` to patch every model."""
    found = after_import("torch._dynamo", f"{__package__}.models:watch_compiles", environment)
    return after_import("torch", f"{__package__}.models:patch_models", found) if patch else found
