"""What related workloads say about this one, and how far they have proved right."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.core.space import Config
from autotune.search.candidates import Candidates
from autotune.search.observations import Observation, Prior, relative_speeds
from autotune.search.surrogate import Surrogate, informative, one_thread, similarity

MAX_PRIORS = 8
MAX_WINNERS = 4
MAX_POINTS = 128
MODEL_POINTS = 12
"""With fewer distinct configs than this, the priors give their winners and no model."""
THOROUGH_POINTS = 40
"""With fewer, the priors may be searches that have only begun, and agreeing with them proves little."""
VERDICT_RESULTS = 6
OPENING = 8
"""Of the search's first configs, the priors choose those up to this number."""
EDITED_OPENING = 12
"""After an edit. It is also the shortest search, which then takes one round of builds."""
GOOD_ERROR = 0.06
EDITED_ERROR = 0.10
USELESS_ERROR = 0.3
GOOD_WINNER = 0.9
UNBEATEN_WINNER = 0.98
CLOSE_RIVAL = 0.8
AS_GOOD = 0.99
"""Of the best speed. On a flat peak, timing noise would keep bringing a new best, and a round of its rivals."""


def _has_edit(priors: Sequence[Prior]) -> bool:
    return any(prior.distance == 0 and prior.has_ended for prior in priors)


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
        self._measured = np.empty(0, dtype=int)  # the candidate rows that the priors have times for
        self._errors: dict[int, float] = {}  # by the number of results
        self._rivals: dict[int, list[int]] = {}  # likewise

    def replace(self, priors: Sequence[Prior]) -> None:
        """Cheap: the model is fitted by `refresh`, when a round is planned."""
        useful = [prior for prior in priors if any(seen.time_us is not None for seen in prior.observations)]
        nearest = sorted(useful, key=lambda prior: prior.distance)[:MAX_PRIORS]
        self.priors = [Prior(tuple(prior.observations), prior.distance, prior.has_ended) for prior in nearest]

    def refresh(self) -> None:
        if self.priors == self._modelled:
            return
        self._modelled, self._errors, self._rivals = self.priors, {}, {}
        self.winners = self._map_winners()
        with one_thread():
            self._fit()

    @property
    def has_model(self) -> bool:
        return self._points >= MODEL_POINTS and self._candidates.encoding.weights.size > 0

    @property
    def opening(self) -> int:
        """How many configs the priors choose before any result."""
        return EDITED_OPENING if _has_edit(self.priors) and not self._candidates.is_large else OPENING

    def expected_speeds(self, features: np.ndarray) -> np.ndarray:
        return np.clip(self._model.forecast(features).mean, 0.0, None)

    def probe(self, rows: np.ndarray, asked: Sequence[Config]) -> int | None:
        """One of `rows` that was fast for the priors, and is unlike all of `asked`.

        Configs near the priors' best would agree with them even where the optimum has moved far away.
        """
        candidates, encoding = self._candidates, self._candidates.encoding
        rows = np.intersect1d(rows, self._measured)
        if not self.has_model or not rows.size or len(asked) >= self.opening:
            return None
        features, scale = candidates.features[rows], np.sqrt(encoding.weights)
        alike = similarity(features * scale, encoding.features(encoding.levels(asked)) * scale).max(axis=1, initial=0)
        novelty = 1 - alike if len(asked) < OPENING else 1  # the rest follow the old ranking
        return int(rows[(self.expected_speeds(features) * novelty).argmax()])

    def effort(self, results: Sequence[Observation]) -> float:
        """The share of a cold search's trials that this one needs, by how right the priors have been."""
        if not self.priors or len(results) < VERDICT_RESULTS:
            return 1.0
        if not self._modelled:
            self.refresh()
        error = self.error(results) if self._points >= THOROUGH_POINTS else math.inf
        if self._candidates.is_large:
            return 1 / 2 if error <= (EDITED_ERROR if _has_edit(self._modelled) else GOOD_ERROR) else 1.0
        effort = min(max(error / USELESS_ERROR, 1 / 4), 1.0)
        # A lone observation is a finished search's winner.
        if error < math.inf or any(prior.has_ended or len(prior.observations) == 1 for prior in self._modelled):
            candidates = self._candidates
            levels = candidates.encoding.levels([result.config for result in results])
            is_winner = (levels[:, None] == candidates.levels[self.winners]).all(axis=2).any(axis=1)
            speed = relative_speeds(results)[is_winner].max(initial=0.0)
            effort = min(effort, 1 / 3 if speed >= UNBEATEN_WINNER else 1 / 2 if speed >= GOOD_WINNER else 1.0)
            if speed < UNBEATEN_WINNER and _has_edit(self._modelled):  # the edit has moved the peak
                effort = max(effort, 1 / 2)
        return effort

    def rivals(self, results: Sequence[Observation]) -> list[int]:
        """What a short search must still try: its best config with one knob at the priors' next best value.

        Another size can reorder such neighbours, by how they fill the last wave, while all else comes true.
        """
        if not self.has_model or _has_edit(self.priors) or self.effort(results) == 1:
            return []
        candidates = self._candidates
        if len(results) not in self._rivals:
            first = int((relative_speeds(results) >= AS_GOOD).argmax())
            best = candidates.encoding.levels([results[first].config])
            changes = candidates.levels != best
            rows = np.flatnonzero(changes.sum(axis=1) == 1)
            with one_thread():
                expected = self.expected_speeds(
                    candidates.encoding.features(np.vstack([best, candidates.levels[rows]]))
                )
            close = [at for at in np.argsort(expected[1:]) if expected[1 + at] >= CLOSE_RIVAL * expected[0]]
            self._rivals[len(results)] = list({changes[row].argmax(): int(row) for row in rows[close]}.values())
        return [row for row in self._rivals[len(results)] if candidates.untried[row]]

    def may_mislead(self, results: Sequence[Observation]) -> bool:
        """Whether their good configs could hold the search on a lower peak than it would climb alone."""
        is_judged = len(results) >= VERDICT_RESULTS
        return bool(self.priors) and self._candidates.is_large and is_judged and self.effort(results) == 1

    def error(self, results: Sequence[Observation]) -> float:
        """By how much the priors have missed the relative speeds of `results`, which may only grow between calls."""
        if len(results) not in self._errors:
            encoding, speeds = self._candidates.encoding, relative_speeds(results)
            ran = [result.config for result in results if result.time_us is not None]
            if not self.has_model or len(ran) < VERDICT_RESULTS:
                return math.inf
            with one_thread():
                forecast = self._model.forecast(encoding.features(encoding.levels(ran)))
            # Where the priors have no times, their model may be wrong though the workloads are alike.
            weights, speeds = 1 / (forecast.spread**2 + 0.02**2), speeds[speeds > 0]
            expected = np.maximum(forecast.mean, 0.01)
            expected *= (weights * expected) @ speeds / ((weights * expected) @ expected)
            self._errors[len(results)] = math.sqrt(np.average((expected - speeds) ** 2, weights=weights))
        return self._errors[len(results)]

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
            self._measured = self._candidates.rows_of(distinct[kept])
