"""The default sampler: proposes the configs that a model of the results expects to improve most on the best."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import optuna

from autotune.core.space import Config
from autotune.search.observations import relative_speeds
from autotune.search.samplers import ConfigSampler, Knowledge
from autotune.search.surrogate import Forecast, Surrogate, informative
from autotune.search.warm_start import VERDICT_RESULTS, Trust

MODEL_RESULTS = 4
"""Configs that must have run before a model is fitted."""
TRIALS_PER_BRANCH = 3
ODD_SIZE_ODDS = 0.25
"""How much less likely an opening draw is for each size that is not a power of two, which hardware tends to favour."""
ODD_SIZE_HANDICAP = 0.4
"""The same leaning, in standard deviations of the model's score. Results soon outweigh it."""
SPEED_OFFSET = 0.3
"""Priors err by a factor, so their error is modelled in logarithms. The offset mutes the slowest configs."""
MAX_POINTS = 128
MAX_SCORED = 3000
LEADERS = 4


class ModelSampler(ConfigSampler):
    """The priors' winners, then a look at each branch, then the model's choices."""

    def __init__(self, knowledge: Knowledge, seed: int) -> None:
        super().__init__(knowledge, seed)
        self._model = Surrogate(knowledge.candidates.encoding.weights)
        self._correction = Surrogate(knowledge.candidates.encoding.weights)

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        known = self.known
        known.warm_start.refresh()
        speeds = relative_speeds(known.results)
        leaders = [known.results[index].config for index in np.argsort(-speeds, kind="stable")[:LEADERS]]
        known.candidates.grow(leaders)
        ready = np.count_nonzero(speeds) >= MODEL_RESULTS and known.candidates.features.shape[1] > 0
        rows = itertools.chain(
            (row for row in known.warm_start.winners if known.candidates.untried[row]),
            self._cover_branches(),
            self._promising(speeds, leaders) if ready else self._opening(),
        )
        for row in itertools.islice(rows, min(count, known.candidates.untried_count)):
            yield known.candidates.configs[row]

    def _guided(self) -> bool:
        """Whether to follow the priors' model: yes until the results speak against it."""
        results, warm_start = self.known.results, self.known.warm_start
        if not warm_start.has_model:
            return False
        return len(results) < VERDICT_RESULTS or warm_start.trust(results) in (Trust.PARTIAL, Trust.FULL)

    def _cover_branches(self) -> Iterator[int]:
        """A look at each branch, however small, and whatever the priors think of it."""
        candidates, guided = self.known.candidates, self._guided()
        for looks in range(1 if guided else TRIALS_PER_BRANCH):
            for branch in np.unique(candidates.branch):
                inside = candidates.branch == branch
                rows = np.flatnonzero(inside & candidates.untried)
                if rows.size and inside.sum() - rows.size <= looks:
                    yield self._favourite(rows) if guided else self._draw(rows)

    def _opening(self) -> Iterator[int]:
        """Until there are results to model: the priors' favourites and random draws, which test the priors, in turn."""
        candidates = self.known.candidates
        for turn in itertools.count():
            if self._guided() and turn % 2 == 0:
                yield self._favourite(np.flatnonzero(candidates.untried))
            else:
                branch = self._rng.choice(np.unique(candidates.branch[candidates.untried]))
                yield self._draw(np.flatnonzero(candidates.untried & (candidates.branch == branch)))

    def _draw(self, rows: np.ndarray) -> int:
        candidates = self.known.candidates
        odds = ODD_SIZE_ODDS ** candidates.encoding.odd_sizes(candidates.features[rows])
        return int(self._rng.choice(rows, p=odds / odds.sum()))

    def _favourite(self, rows: np.ndarray) -> int:
        rows = self._shortlist(rows, [self.known.candidates.configs[row] for row in self.known.warm_start.winners])
        return int(rows[self.known.warm_start.expected_speeds(self.known.candidates.features[rows]).argmax()])

    def _promising(self, speeds: np.ndarray, leaders: Sequence[Config]) -> Iterator[int]:
        candidates = self.known.candidates
        rows = self._shortlist(np.flatnonzero(candidates.untried), leaders)
        awaited = self._features([*self.known.pending.values(), *self.planned])
        guided = self._guided()
        forecast, best = self._forecast(speeds, np.vstack([candidates.features[rows], awaited]), guided)
        for index in range(len(awaited)):
            forecast.expect_result(len(rows) + index)
        adjacent = (candidates.levels[rows] != candidates.encoding.levels(leaders[:1])).sum(axis=1) == 1
        for turn in range(len(rows)):
            allowed = candidates.untried[rows]
            # A guided search is short, and must polish its best config from the start.
            if guided and turn % 2 == 0 and (allowed & adjacent).any():
                allowed &= adjacent
            # Expected improvement alone prefers the unknown to the last few percent of a smooth peak.
            merit = forecast.mean if turn % 4 == 1 else forecast.expected_improvement(best)
            index = int(np.where(allowed, merit[: len(rows)], -np.inf).argmax())
            yield rows[index]
            forecast.expect_result(index)

    def _forecast(self, speeds: np.ndarray, points: np.ndarray, guided: bool) -> tuple[Forecast, float]:
        """The forecast at `points`, and the best result so far on its scale."""
        results, warm_start = self.known.results, self.known.warm_start
        kept = informative(speeds, MAX_POINTS)
        features, speeds = self._features([results[index].config for index in kept]), speeds[kept]
        if guided:
            model, scores = self._correction, np.log(speeds + SPEED_OFFSET)
            guess = np.log(warm_start.expected_speeds(np.vstack([features, points])) + SPEED_OFFSET)
        else:
            model, scores = self._model, _normal_scores(speeds)
            guess = -ODD_SIZE_HANDICAP * self.known.candidates.encoding.odd_sizes(np.vstack([features, points]))
        model.fit(features, scores - guess[: len(scores)])
        forecast = model.forecast(points)
        forecast.mean += guess[len(scores) :]
        return forecast, scores.max()

    def _shortlist(self, rows: np.ndarray, leaders: Sequence[Config]) -> np.ndarray:
        """As many rows as are affordable to score: those fewest knobs away from a leader, and a sample of the rest."""
        if len(rows) <= MAX_SCORED:
            return rows
        candidates = self.known.candidates
        rows = self._rng.permutation(rows)
        levels = candidates.levels[rows]
        changes = [(levels != leader).sum(axis=1) for leader in candidates.encoding.levels(leaders)]
        closest = np.argsort(np.min(changes, axis=0), kind="stable")[: MAX_SCORED // 2]
        return np.r_[rows[closest], np.delete(rows, closest)[: MAX_SCORED // 2]]

    def _features(self, configs: Sequence[Config]) -> np.ndarray:
        encoding = self.known.candidates.encoding
        return encoding.features(encoding.levels(configs))


def _normal_scores(speeds: np.ndarray) -> np.ndarray:
    """Ranks, spread like a normal sample. Raw speeds have cliffs, which a smooth model would spend itself on."""
    from scipy.special import ndtri

    ordered = np.sort(speeds)
    ranks = (np.searchsorted(ordered, speeds, "left") + np.searchsorted(ordered, speeds, "right")) / 2
    return ndtri(ranks / len(speeds))
