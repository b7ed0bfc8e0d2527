"""What other searches know that may help this one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.device import Device
from ..core.workload import Workload, distance
from ..search import Observation, Prior
from ..search.warm_start import MAX_PRIORS
from ..store.trials import TrialLog, by_config
from ..store.winners import Winner, Winners


class PriorTrials:
    """Winners and their trials from the cache, and the trials of this run as they come in."""

    def __init__(self, cache_dir: Path, device: Device) -> None:
        self.cache_dir, self.device = cache_dir, device
        self._stored: dict[str, list[tuple[float, Winner]]] = {}
        self._live: dict[str, tuple[dict[str, Any], Prior]] = {}
        self._read: dict[tuple[str, str], Sequence[Observation]] = {}

    def share(self, workload: Workload, observations: Sequence[Observation], has_ended: bool = False) -> None:
        self._live[workload.key] = (workload.to_json(), Prior(tuple(observations), 0.0, has_ended))

    def has_ended_search(self, op: str) -> bool:
        """In this run."""
        return any(workload["op"] == op and prior.has_ended for workload, prior in self._live.values())

    def nearest(self, workload: Workload) -> list[Prior]:
        own = workload.to_json()
        if workload.key not in self._stored:
            self._stored[workload.key] = Winners(self.cache_dir).nearest(workload, self.device)[: 2 * MAX_PRIORS]
        near: list[tuple[float, Winner | Prior]] = [
            (distance(own, other), prior)
            for other, prior in self._live.values()
            if other["op"] == workload.op and other != own and prior.observations
        ]
        for far, winner in self._stored[workload.key]:
            if winner.device["name"] != self.device.name or (winner.workload != own and winner.key not in self._live):
                near.append((far, winner))
        near.sort(key=lambda pair: pair[0])
        return [
            Prior(self._trials(each), far, has_ended=True) if isinstance(each, Winner) else replace(each, distance=far)
            for far, each in near[:MAX_PRIORS]
        ]

    def _trials(self, winner: Winner) -> Sequence[Observation]:
        if (name := (winner.device["name"], winner.key)) not in self._read:
            trials = TrialLog(self.cache_dir, winner.device["name"], winner.workload["op"], winner.key).read()
            observations = tuple(Observation(trial.config, trial.time_us) for trial in by_config(trials).values())
            self._read[name] = observations or (Observation(winner.config, winner.time_us),)
        return self._read[name]
