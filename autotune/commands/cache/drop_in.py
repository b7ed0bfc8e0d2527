"""The winners of TileLang's decorator have no op, until `--import` names the script that has their function."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from ...store.binaries import Binaries
from ...store.validity import staleness
from .inventory import Stored, WinnerKernels, device_of


def with_kernels(stored: Stored, cache_dir: Path) -> Stored:
    """Any other winner stays as it is. `reason` says why it has no kernels, or why they cannot be checked here."""
    winner = stored.winner
    if not (winner and winner.is_drop_in and stored.status == "current"):
        return stored
    if not winner.search["call"]:
        return replace(stored, reason="only its script can make its kernel, and that builds and checks it when it runs")
    lost = replace(stored, reason="no imported function traces to its program; name its script with --import")
    if "tilelang" not in sys.modules:
        return lost
    from ...dropin.proving import panel_of
    from ...dropin.stored import remade

    if (found := remade(winner, device := device_of(winner))) is None:
        return lost
    call, problem = found
    kernels = WinnerKernels(problem.op, problem.workload, device, panel_of(winner), None, Binaries(cache_dir))
    if any(staleness(winner, kernels.request(each["config"]), kernels.binaries.programs) for each in winner.finalists):
        return lost
    is_one_shape = all(call.declared_by(each["config"]) == call.signature.declared for each in winner.finalists)
    reason = None if is_one_shape else "a knob decides the shapes of its tensors, so only its script can check it"
    return replace(stored, kernels=kernels, reason=reason)
