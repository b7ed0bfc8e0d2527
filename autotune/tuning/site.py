"""Where searches run, and what they report as they go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..core.device import Device
from ..manifest.options import TuningOptions
from ..store.trials import Trial
from .contest import Contest
from .results import TuningResult


@dataclass(frozen=True)
class Listener:
    on_open: Callable[[Contest], None]  # with the workload's lock held, before its log is read
    on_trial: Callable[[Trial], None]
    on_result: Callable[[Contest, TuningResult], None]
    on_tick: Callable[[Sequence[Contest]], None]  # gets those that are under way


class Site(Protocol):
    """This host, or a cluster."""

    @property
    def devices(self) -> Sequence[Device]: ...

    def search(self, contests: Sequence[Contest], options: TuningOptions, deadline: float, listener: Listener) -> None:
        """Gives each contest a result."""
