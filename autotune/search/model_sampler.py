"""The default sampler: proposes the configs that a model of the results expects to improve most on the best."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np
import optuna

from autotune.core.space import Config, config_key
from autotune.search import opening, programs
from autotune.search.observations import PROGRAM_FEATURES, Observation, relative_speeds
from autotune.search.samplers import ConfigSampler, Knowledge
from autotune.search.surrogate import Forecast, Surrogate, informative, one_thread
from autotune.search.warm_start import OPENING

MODEL_RESULTS = 4
"""Configs that must have run before a model is fitted."""
OPENING_LOOKS, LOOKS = 2, 4
CLEARLY_SLOWER = 0.7
"""A branch gets `LOOKS` trials, unless its first ones have less than this share of the best speed."""
SECOND_CHANCE = 24
"""From this many results on, the model may go back to such a branch."""
FAILURES_COUNT = 16
"""With fewer results, a failure is taken as middling. The best configs often lie just short of a hardware limit."""
ODD_SIZE_HANDICAP = 0.35
"""For a size that is not a power of two, in standard deviations of the model's score. Results soon outweigh it."""
OPTIMISM = 4.0
"""Standard deviations in a neighbour's favour. One knob can be a cliff, which a smooth model would not look over."""
MAX_POINTS = 128
MAX_SCORED = 3000
LEADERS = 4
MARGIN = 0.25
"""Standard deviations by which a config must beat the best to count as a gain. Near copies of the best do not."""
ALONE = 0.75
"""The share of the budget for which a search that its priors may mislead goes on without them."""


class ModelSampler(ConfigSampler):
    """The priors' best configs, then a look at each branch, then the model's choices."""

    def __init__(self, knowledge: Knowledge, seed: int) -> None:
        super().__init__(knowledge, seed)
        weights = knowledge.candidates.encoding.weights
        self._model = Surrogate(np.r_[weights, [programs.WEIGHT] * len(PROGRAM_FEATURES)])
        self._inherited: set[str] = set()  # the configs that the priors chose

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        known, candidates = self.known, self.known.candidates
        known.warm_start.refresh()
        results = known.results
        is_alone = known.warm_start.may_mislead(results) and len(results) < ALONE * known.budget
        is_guided = known.warm_start.has_model and not is_alone
        if is_alone:
            results = [result for result in results if config_key(result.config) not in self._inherited]
        speeds = relative_speeds(results)
        leaders = [results[index].config for index in np.argsort(-speeds, kind="stable")[:LEADERS]]
        candidates.grow(leaders)
        ready = np.count_nonzero(speeds) >= MODEL_RESULTS and candidates.features.shape[1] > 0
        rows = itertools.chain(
            (self._inherit(row) for row in known.warm_start.winners if candidates.untried[row]),
            self._cover_branches(is_guided),
            (row for row in known.warm_start.rivals(known.results) if candidates.untried[row]),
            self._promising(results, leaders, is_guided) if ready else self._opening(),
        )
        with one_thread():
            for row in itertools.islice(rows, min(count, candidates.untried_count)):
                yield candidates.configs[row]

    def _inherit(self, row: int) -> int:
        self._inherited.add(config_key(self.known.candidates.configs[row]))
        return row

    def _cover_branches(self, is_guided: bool) -> Iterator[int]:
        """A look at each branch, however small, and whatever the priors think of it. Without them, a few more."""
        known, candidates, is_slower = self.known, self.known.candidates, self._slower_branches()
        is_opening = len(known.asked) + len(self.planned) < OPENING
        for looks in range(1 if is_guided else OPENING_LOOKS if is_opening else LOOKS):
            for branch in np.flatnonzero(~is_slower):
                inside = candidates.branch == branch
                rows = np.flatnonzero(inside & candidates.untried)
                if rows.size and inside.sum() - rows.size <= looks:
                    yield self._open_with(rows)

    def _slower_branches(self) -> np.ndarray:
        """Whether each branch has proved clearly slower than the best."""
        candidates, results = self.known.candidates, self.known.results
        best, looks = np.zeros((2, len(candidates.space.branches)))
        levels = candidates.encoding.levels([result.config for result in results])
        for own, speed in zip(levels, relative_speeds(results), strict=True):
            branch = candidates.branch[candidates.rows_of(own[None])]
            best[branch] = np.maximum(best[branch], speed)
            looks[branch] += speed > 0
        return (looks >= OPENING_LOOKS) & (best < CLEARLY_SLOWER)

    def _opening(self) -> Iterator[int]:
        while True:
            yield self._open_with(np.flatnonzero(self.known.candidates.untried))

    def _open_with(self, rows: np.ndarray) -> int:
        known, asked = self.known, [*self.known.asked, *self.planned]
        probe = known.warm_start.probe(rows, asked)
        return opening.draw(known.candidates, rows, asked, self._rng) if probe is None else self._inherit(probe)

    def _promising(self, results: Sequence[Observation], leaders: Sequence[Config], is_guided: bool) -> Iterator[int]:
        known, candidates = self.known, self.known.candidates
        rows = np.flatnonzero(candidates.untried)
        if len(results) < SECOND_CHANCE:
            rivals = rows[~self._slower_branches()[candidates.branch[rows]]]
            rows = rivals if len(rivals) >= OPENING else rows
        by_knob = np.ascontiguousarray(candidates.levels[rows].T)
        changes = (by_knob != candidates.encoding.levels(leaders)[:, :, None]).sum(axis=1, dtype=np.int16)
        if len(rows) > MAX_SCORED:  # those fewest knobs away from a leader, and a sample of the rest
            order = changes.min(axis=0) + self._rng.random(len(rows))
            order[self._rng.integers(len(rows), size=MAX_SCORED // 2)] = -1
            kept = np.argpartition(order, MAX_SCORED)[:MAX_SCORED]
            rows, changes = rows[kept], changes[:, kept]
        awaited = candidates.encoding.levels([*known.pending.values(), *self.planned])
        forecast, best = self._forecast(results, np.vstack([candidates.levels[rows], awaited]), is_guided)
        for index in range(len(awaited)):
            forecast.expect_result(len(rows) + index)
        is_short = known.warm_start.effort(known.results) < 1
        for turn in itertools.islice(itertools.count(len(results) + len(awaited)), len(rows)):
            allowed = candidates.untried[rows]
            # Expected improvement alone prefers the unknown to the last few percent of a smooth peak.
            merit = forecast.log_expected_improvement(best + MARGIN) if turn % 8 else forecast.mean
            if turn % 4 == 3 and (near := allowed & (changes.min(axis=0) == 1)).any():
                allowed, merit = near, forecast.mean + OPTIMISM * forecast.spread
            elif is_short and turn % 2 == 0 and (near := allowed & (changes[0] == 1)).any():
                allowed = near  # a short search must polish its best config from the start
            index = int(np.where(allowed, merit[: len(rows)], -np.inf).argmax())
            yield self._inherit(rows[index]) if is_guided else rows[index]
            forecast.expect_result(index)

    def _forecast(self, results: Sequence[Observation], levels: np.ndarray, is_guided: bool) -> tuple[Forecast, float]:
        """The forecast for the configs with these `levels`, and the best result so far on its scale."""
        encoding, speeds = self.known.candidates.encoding, relative_speeds(results)
        if len(speeds) < FAILURES_COUNT:
            speeds = np.where(speeds > 0, speeds, np.median(speeds[speeds > 0]))
        kept = informative(speeds, MAX_POINTS)
        results, scores, told = [results[index] for index in kept], _scores(speeds[kept]), len(kept)
        levels = np.vstack([encoding.levels([result.config for result in results]), levels])
        points = encoding.features(levels)
        guess = -ODD_SIZE_HANDICAP * encoding.odd_sizes(levels)
        if is_guided:
            expected = self.known.warm_start.expected_speeds(points)
            guess += _slope(expected[:told], scores - guess[:told]) * expected
        points = np.hstack([points, programs.program_features(results, points)])
        self._model.fit(points[:told], scores - guess[:told])
        forecast = self._model.forecast(points[told:])
        forecast.mean += guess[told:]
        return forecast, scores.max()


def _scores(speeds: np.ndarray) -> np.ndarray:
    """Ranks smooth over cliffs and tell slow configs apart. Squared speeds say how far the best ones stand out."""
    ordered = np.sort(speeds)
    ranks = (np.searchsorted(ordered, speeds, "left") + np.searchsorted(ordered, speeds, "right")) / 2
    normal = np.array([NormalDist().inv_cdf(rank / len(speeds)) for rank in ranks])
    return _standardised(_standardised(normal) + _standardised(speeds**2))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-3)


def _slope(expected: np.ndarray, scores: np.ndarray) -> float:
    """How much of the priors' forecast to believe: as much as has come true."""
    expected = expected - expected.mean()
    return max(float(expected @ scores / (expected @ expected + 0.01)), 0.0)
