"""What other searches know that may help this one."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..device import Device
from ..runtime.selection import OTHER_DEVICE
from ..search import Observation, Prior
from ..store.trials import TrialLog
from ..store.winners import Winner, Winners
from ..workload import Workload, distance

_NEAREST = 8


class Experience:
    """Winners and their trials from the cache, and the trials of this run as they come in."""

    def __init__(self, cache_dir: Path, device: Device) -> None:
        self.cache_dir, self.device = cache_dir, device
        self._stored: dict[str, list[Winner]] = {}
        self._live: dict[str, tuple[dict[str, Any], Sequence[Observation]]] = {}
        self._read: dict[int, Sequence[Observation]] = {}

    def share(self, workload: Workload, observations: Sequence[Observation]) -> None:
        self._live[workload.key] = (workload.to_json(), tuple(observations))

    def priors(self, workload: Workload) -> list[Prior]:
        own = workload.to_json()
        if workload.op not in self._stored:
            self._stored[workload.op] = list(Winners(self.cache_dir).of_op(workload.op, self.device.kind))
        near: list[tuple[float, Winner | Sequence[Observation]]] = [
            (distance(own, other), observations)
            for other, observations in self._live.values()
            if other["op"] == workload.op and other != own and observations
        ]
        for winner in self._stored[workload.op]:
            if winner.device["name"] != self.device.name:
                near.append((distance(own, winner.workload) + OTHER_DEVICE, winner))
            elif winner.workload != own and winner.key not in self._live:
                near.append((distance(own, winner.workload), winner))
        near.sort(key=lambda pair: pair[0])
        return [Prior(self._trials(each) if isinstance(each, Winner) else each, far) for far, each in near[:_NEAREST]]

    def _trials(self, winner: Winner) -> Sequence[Observation]:
        if id(winner) not in self._read:
            trials = TrialLog(self.cache_dir, winner.device["name"], winner.workload["op"], winner.key).read()
            observations = tuple(Observation(trial.config, trial.time_us) for trial in trials)
            self._read[id(winner)] = observations or (Observation(winner.config, winner.time_us),)
        return self._read[id(winner)]
