"""`autotune cache list`."""

from __future__ import annotations

from ..options import CacheOptions
from .inventory import Stored, stored_winners
from .reports import CacheOutcome, Report
from .selection import opened


def list_winners(options: CacheOptions) -> CacheOutcome:
    return CacheOutcome([_listed(each) for each in stored_winners(*opened(options))])


def _listed(stored: Stored) -> Report:
    report = Report.of(stored, stored.status, stored.reason)
    if stored.kernels:
        # A processor of the same name may have other instructions, and then has binaries of its own.
        kernels = (stored.kernels.device.kind == "cpu" and stored.kernels.here()) or stored.kernels
        report.built = not kernels.unbuilt()
    elif stored.winner and stored.winner.is_drop_in:
        report.built = stored.recorded_binary is not None
    return report
