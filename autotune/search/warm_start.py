"""What related workloads say about this one, and how far they have proved right."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import numpy as np

from autotune.search.candidates import Candidates
from autotune.search.observations import Observation, Prior, relative_speeds
from autotune.search.surrogate import Surrogate, informative

MAX_PRIORS = 8
MAX_WINNERS = 4
MAX_POINTS = 128
MODEL_POINTS = 12
"""With fewer distinct configs than this, the priors give their winners and no model."""
THOROUGH_POINTS = 40
"""With fewer, the priors may be searches that have only begun, and agreeing with them proves little."""
VERDICT_RESULTS = 6
GOOD_ERROR = 0.1
GOOD_CORRELATION = 0.8
USEFUL_CORRELATION = 0.5
GOOD_WINNER = 0.9
UNBEATEN_WINNER = 0.98


class Trust(enum.Enum):
    """How well the priors have predicted this workload's results."""

    NONE = enum.auto()
    WINNERS = enum.auto()  # their model is wrong, but one of their winners is good
    PARTIAL = enum.auto()
    FULL = enum.auto()


class WarmStart:
    """The priors, translated to the candidates of this search."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self.priors: list[Prior] = []
        self._model = Surrogate(candidates.encoding.weights)
        self._modelled: list[Prior] = []
        self._points = 0
        self.winners: list[int] = []
        """The candidate rows closest to the priors' best configs, nearest workload first."""
        self._verdict: tuple[int, Trust] | None = None

    def replace(self, priors: Sequence[Prior]) -> None:
        """Cheap: the model is fitted by `refresh`, when a round is planned."""
        useful = [prior for prior in priors if any(seen.time_us is not None for seen in prior.observations)]
        nearest = sorted(useful, key=lambda prior: prior.distance)[:MAX_PRIORS]
        self.priors = [Prior(tuple(prior.observations), prior.distance) for prior in nearest]

    def refresh(self) -> None:
        if self.priors == self._modelled:
            return
        self._modelled, self._verdict = self.priors, None
        self.winners = self._map_winners()
        self._fit()

    @property
    def has_model(self) -> bool:
        return self._points >= MODEL_POINTS and self._candidates.encoding.weights.size > 0

    def expected_speeds(self, features: np.ndarray) -> np.ndarray:
        return np.clip(self._model.predict(features), 0.0, None)

    def trust(self, results: Sequence[Observation]) -> Trust:
        """`results` may only grow from one call to the next."""
        if not self.priors or len(results) < VERDICT_RESULTS:
            return Trust.NONE
        if not self._modelled:
            self.refresh()
        if self._verdict is None or self._verdict[0] != len(results):
            self._verdict = (len(results), self._judge(results))
        return self._verdict[1]

    def _judge(self, results: Sequence[Observation]) -> Trust:
        candidates = self._candidates
        speeds = relative_speeds(results)
        levels = candidates.encoding.levels([result.config for result in results])
        is_winner = (levels[:, None] == candidates.levels[self.winners]).all(axis=2).any(axis=1)
        winner_speed = speeds[is_winner].max(initial=0.0)
        ran = speeds > 0
        if self._points < THOROUGH_POINTS or ran.sum() < VERDICT_RESULTS:
            # A lone observation is a finished search's winner.
            finished = any(len(prior.observations) == 1 for prior in self._modelled)
            return Trust.PARTIAL if finished and winner_speed >= UNBEATEN_WINNER else Trust.NONE
        expected, speeds = self.expected_speeds(candidates.encoding.features(levels[ran])), speeds[ran]
        correlation = _correlation(expected, speeds)
        agrees = correlation >= GOOD_CORRELATION or np.std(expected - speeds) <= GOOD_ERROR
        if agrees and winner_speed >= GOOD_WINNER:
            return Trust.FULL
        if agrees or correlation >= USEFUL_CORRELATION:
            return Trust.PARTIAL
        return Trust.WINNERS if winner_speed >= GOOD_WINNER else Trust.NONE

    def _map_winners(self) -> list[int]:
        nearest = self.priors[:MAX_WINNERS]
        winners = [prior.observations[int(relative_speeds(prior.observations).argmax())].config for prior in nearest]
        self._candidates.add_neighbours(winners)
        rows = np.arange(len(self._candidates.configs))
        return list(dict.fromkeys(self._candidates.nearest(winner, rows) for winner in winners if rows.size))

    def _fit(self) -> None:
        """One model of relative speed for all priors, the nearer ones counting for more."""
        encoding = self._candidates.encoding
        self._points = 0
        if not self.priors:
            return
        levels, speeds, weights = [], [], []
        for prior in self.priors:
            usable = [self._candidates.has_branch_for(seen.config) for seen in prior.observations]
            levels.append(encoding.levels([seen.config for seen in prior.observations])[usable])
            speeds.append(relative_speeds(prior.observations)[usable])
            weights += [math.exp(max(self.priors[0].distance - prior.distance, -6.0))] * sum(usable)
        distinct, point = np.unique(np.vstack(levels), axis=0, return_inverse=True)
        self._points = len(distinct)
        if self.has_model:
            weight = np.bincount(point.ravel(), weights)
            speed = np.bincount(point.ravel(), np.concatenate(speeds) * weights) / weight
            kept = informative(speed + 0.1 * np.log(weight), MAX_POINTS)
            doubt = 0.03 * np.maximum(-np.log(weight[kept]), 0.0)
            self._model.fit(encoding.features(distinct[kept]), speed[kept], doubt)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if min(first.std(), second.std()) > 1e-9 else 0.0
