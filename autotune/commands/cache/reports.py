"""What the cache commands report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.space import Config
from ...store.winners import first_of
from .inventory import Stored


@dataclass
class Report:
    """A winner, and what a command found or did. Times are in microseconds."""

    op: str
    id: str
    status: str
    device: str
    key: str
    shipped: bool
    reason: str | None = None
    config: Config | None = None
    time_us: float | None = None
    torch_us: float | None = None
    tuned_at: str | None = None
    built: bool | None = None  # from `list`: whether its binaries are in the cache
    measured_us: float | None = None  # from `verify`

    @classmethod
    def of(cls, stored: Stored, status: str, reason: str | None = None) -> Report:
        path, winner = first_of(stored.path), stored.winner
        report = cls(path.parent.name, stored.name, status, path.parent.parent.name, path.stem, stored.shipped, reason)
        if winner is not None:
            report.config, report.tuned_at = winner.config, winner.tuned_at
            report.time_us, report.torch_us = winner.time_us, winner.torch_us
        return report


@dataclass(frozen=True)
class CacheOutcome:
    reports: list[Report]
    failing: Sequence[str] = ()  # the statuses that make the command fail
    interrupted: bool = False
    counts: dict[str, int] = field(default_factory=dict)  # of the other things that it moved
