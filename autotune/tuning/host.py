"""Searches on this machine's processor or cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..backends import BACKENDS
from ..core.device import Device
from ..core.errors import CompilerMissingError
from ..manifest.options import TuningOptions
from ..workers.pool import Nurseries
from .contest import Contest
from .scheduler import Scheduler
from .site import Listener


@dataclass(frozen=True)
class Host:
    devices: Sequence[Device]  # of one kind
    nurseries: Nurseries
    share: float = 1.0  # of a time limit, where other hosts' workloads are to have the rest

    def search(self, contests: Sequence[Contest], options: TuningOptions, deadline: float, listener: Listener) -> None:
        kind = self.devices[0].kind
        try:
            BACKENDS[kind].require_compiler()
        except CompilerMissingError as error:
            for contest in contests:
                listener.on_result(contest, contest.ended("failed", str(error)))
            return
        self.nurseries.for_building(), self.nurseries.for_running(kind)
        Scheduler(self.devices, options, self.nurseries, listener, deadline).run(contests, self.share)
