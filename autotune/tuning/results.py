"""What `tune` reports for each workload, and `bench` builds on."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.space import Config


@dataclass
class Result:
    """`status` is `tuned`, `cached`, `measured`, `planned`, `skipped` or `failed`; the last two have a `reason`.

    `trials_run` counts this run's new trials, and `failures` those of them that failed, by cause. Times are in
    microseconds, and `interval_us` is the 95% confidence interval of `time_us`.
    """

    op: str
    id: str
    status: str
    trials_run: int = 0
    config: Config | None = None
    time_us: float | None = None
    interval_us: list[float] | None = None
    torch_us: float | None = None
    default_us: float | None = None
    failures: dict[str, int] = field(default_factory=dict)
    reason: str | None = None


@dataclass
class TuningResult(Result):
    """`device` is the name that the winner is stored under. A run over several models of card has a result for each."""

    device: str = ""
