"""The default sampler: proposes what a model of the results so far expects to be fast."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import optuna

from autotune.search.observations import relative_speeds
from autotune.search.samplers import RandomSampler
from autotune.space import Config


class ModelSampler(RandomSampler):
    adaptive = True

    def propose(self, study: optuna.Study, count: int) -> Iterator[Config]:
        from sklearn.ensemble import ExtraTreesRegressor

        candidates, results = self.known.candidates, self.known.results
        if winners := [row for row in self.known.warm_start.winners() if candidates.untried[row]]:
            yield from (candidates.configs[row] for row in winners[:count])
            return
        if len(results) < 8:
            yield from super().propose(study, count)
            return
        speeds = relative_speeds(results)
        candidates.grow([results[speeds.argmax()].config])
        features = candidates.encoding.features(candidates.encoding.levels([result.config for result in results]))
        forest = ExtraTreesRegressor(30, random_state=int(self._rng.integers(2**31))).fit(features, speeds)
        rows = np.flatnonzero(candidates.untried)
        votes = np.array([tree.predict(candidates.features[rows]) for tree in forest.estimators_])
        yield from (candidates.configs[row] for row in rows[np.argsort(-votes.mean(0) - votes.std(0))[:count]])
