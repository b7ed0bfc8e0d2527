"""`autotune.patch_tilelang`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import tilelang
import tilelang.autotuner
from tilelang.autotuner import tuner as theirs

from ..manifest.options import TuningOptions
from . import budget, tuner
from .decorator import TunedFunction, tuned


def patch_tilelang(trials: int | None = None) -> ExitStack:
    """From now on, or in a `with` block until it ends, `tilelang.autotune` and `AutoTuner` tune with autotune.

    That goes for the kernels which are already defined, and for modules which have already imported those names.

    Args:
        trials: The most configs to try for one call of a kernel. By default `AUTOTUNE_TRIALS`, or else 64.
    """
    TuningOptions.merged({"trials": trials})
    undo = ExitStack()
    changes: list[tuple[Any, str, Any]] = [
        *((module, "autotune", tuned) for module in (tilelang, tilelang.autotuner, theirs)),
        (theirs.AutoTuner, "run", tuner.run),
        (theirs.AutoTuneImpl, "__call__", _call_twin),
        (budget, "chosen", budget.chosen if trials is None else {"trials": trials}),
    ]
    for owner, name, ours in changes:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, ours)
    return undo


def _call_twin(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that TileLang's own decorator has made."""
    if (twin := vars(self).get("_twin")) is None:
        twin = vars(self).setdefault("_twin", TunedFunction.like(self))
    return twin(*args, **kwargs)
