"""What related workloads say about this one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.search.candidates import Candidates
from autotune.search.observations import Observation, Prior, relative_speeds


class WarmStart:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self.priors: list[Prior] = []

    def replace(self, priors: Sequence[Prior]) -> None:
        useful = [prior for prior in priors if any(seen.time_us is not None for seen in prior.observations)]
        self.priors = sorted(useful, key=lambda prior: prior.distance)[:4]

    def winners(self) -> list[int]:
        """The candidate rows closest to the priors' best configs, nearest workload first."""
        winners = [prior.observations[relative_speeds(prior.observations).argmax()].config for prior in self.priors]
        self._candidates.add_neighbours(winners)
        rows = np.arange(len(self._candidates.configs))
        return list(dict.fromkeys(self._candidates.nearest(winner, rows) for winner in winners))

    def predicts_well(self, results: Sequence[Observation]) -> bool:
        return False
