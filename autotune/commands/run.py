"""`autotune run`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import takewhile

from ..core.errors import ArgumentError
from .options import ScriptOptions
from .script import hooks, process


def run_script(options: ScriptOptions) -> int:
    """The program's exit status."""
    _refuse_isolation(options.command)
    chosen = {
        "AUTOTUNE_CACHE_DIR": options.cache_dir and os.path.abspath(os.path.expanduser(options.cache_dir)),
        "AUTOTUNE_TRIALS": options.trials,
        "TILELANG_AUTO_TUNING_DISABLE_CACHE": options.force and 1,
    }
    environment = {**os.environ, **{name: str(value) for name, value in chosen.items() if value}}
    if options.patch:
        environment = hooks.finding_models(True, environment)
    return process.run(options.command, hooks.after_import("tilelang", "autotune:patch_tilelang", environment))


def _refuse_isolation(command: Sequence[str]) -> None:
    """Our hook comes through `PYTHONPATH` and `site`. Without it, TileLang's own tuner would run, and say nothing."""
    if command and re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        for flags in takewhile(re.compile(r"-[bBdEiIOPqRsSuvx]+").fullmatch, command[1:]):
            if flag := next((each for each in "IES" if each in flags), None):
                advice = "drop it, or call autotune.patch_tilelang() in the script"
                raise ArgumentError(f"python -{flag} keeps autotune out of the process; {advice}")
