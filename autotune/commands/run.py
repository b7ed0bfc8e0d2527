"""`autotune run`."""

from __future__ import annotations

import os

from .options import ScriptOptions
from .script import hooks, process


def run_script(options: ScriptOptions) -> int:
    """The program's exit status."""
    chosen = {
        "AUTOTUNE_CACHE_DIR": options.cache_dir and os.path.abspath(os.path.expanduser(options.cache_dir)),
        "AUTOTUNE_TRIALS": options.trials,
        "TILELANG_AUTO_TUNING_DISABLE_CACHE": options.force and 1,
    }
    environment = {**os.environ, **{name: str(value) for name, value in chosen.items() if value}}
    if options.patch:
        environment = hooks.finding_models(True, environment)
    return process.run(options.command, hooks.after_import("tilelang", "autotune:patch_tilelang", environment))
