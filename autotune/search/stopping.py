"""When more trials are unlikely to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from autotune.search.candidates import Candidates
from autotune.search.observations import Observation, relative_speeds
from autotune.search.surrogate import Surrogate, one_thread

FLOOR_MARGIN = 1.02
PROGRESS = 1.02
"""A smaller gain than this may be timing noise, and does not renew the patience."""
LEAST, PATIENCE = 6, 4
"""In eighths of the budget: the fewest trials of a cold search, and its trials since the last progress."""
LEAST_TO_SETTLE = 3
"""Likewise, the fewest results on which a model may rule out the rest of a list."""
SHARE_TO_SETTLE = 1 / 3
"""Of the list. On fewer results, the model has overlooked narrow peaks. As great a share of those must have run."""
SETTLED = 0.01
"""The number of faster configs that the model then still expects."""
_HOPELESS = 0.3  # of the best speed. How much slower a config is, or that it fails, would only blur the model.


def at_floor(results: Sequence[Observation], floor_us: float | None) -> bool:
    return floor_us is not None and any(
        result.time_us is not None and result.time_us <= floor_us * FLOOR_MARGIN for result in results
    )


def trials_to_converge(results: Sequence[Observation], *, budget: int, start: int, effort: float) -> int:
    """The number of results at which the search has converged, unless one of them improves on the best.

    Patience is counted from result number `start` at the earliest. An `effort` below 1 shortens both limits.
    """
    best, last_progress = math.inf, 0
    for number, result in enumerate(results, 1):
        if result.time_us is not None and result.time_us * PROGRESS < best:
            best, last_progress = result.time_us, number
    if not last_progress:
        return budget
    unit = effort * _eighth(budget)
    return round(max(LEAST * unit, max(last_progress, start) + PATIENCE * unit))


def is_settled(results: Sequence[Observation], candidates: Candidates, budget: int) -> bool:
    """Whether no config that lacks a result is likely to make progress. Pending ones are among those."""
    speeds = relative_speeds(results)
    least = max(LEAST_TO_SETTLE * _eighth(budget), SHARE_TO_SETTLE * len(candidates.configs))
    if len(results) < least or np.count_nonzero(speeds) < SHARE_TO_SETTLE * least or not candidates.features.shape[1]:
        return False
    encoding = candidates.encoding
    levels = encoding.levels([result.config for result in results])
    model = Surrogate(encoding.weights)  # a new one, so that the answer depends on the results alone
    with one_thread():
        for _ in range(2):
            model.fit(encoding.features(levels), np.maximum(speeds, _HOPELESS))
        forecast = model.forecast(np.delete(candidates.features, candidates.rows_of(levels), axis=0))
    return sum(forecast.chances_above(PROGRESS)) < SETTLED


def _eighth(budget: int) -> int:
    """A larger budget asks for a more thorough search."""
    return max(8, budget // 8)
