"""What a config's program uses, such as registers, as features. For a config that is not built, they are estimated."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.search.observations import PROGRAM_FEATURES, Observation
from autotune.search.surrogate import similarity

WEIGHT = 0.3
"""How much each is assumed to matter, before any result."""
LEAST_KNOWN = 6
LEAST_RANGE = 2.0
"""In natural logarithms. A few registers more or less should not look like the whole range of a knob."""


def program_features(results: Sequence[Observation], points: np.ndarray) -> np.ndarray:
    """A column for each of `PROGRAM_FEATURES`, in about 0 to 1. The first `points` are the features of `results`."""
    columns = np.zeros((len(points), len(PROGRAM_FEATURES)))
    if sum(bool(result.features) for result in results) < LEAST_KNOWN:
        return columns
    # Threads, blocks and bytes are mostly products of sizes, so their logarithms are linear in the features.
    points = points - points[: len(results)].mean(axis=0)
    built = points[: len(results)]
    covariance = 1 + built @ points.T + 0.05 * similarity(built, points)
    for column, name in enumerate(PROGRAM_FEATURES):
        values = np.array([result.features.get(name, np.nan) for result in results], dtype=float)
        known = np.flatnonzero(np.isfinite(values) & (values >= 0))
        if len(known) >= LEAST_KNOWN:
            logarithms = np.log(values[known] + max(values[known].max() / 256, 1e-9))  # many are 0
            logarithms = (logarithms - logarithms.mean()) / max(np.ptp(logarithms), LEAST_RANGE)
            among_known = covariance[np.ix_(known, known)] + 1e-4 * np.eye(len(known))
            columns[:, column] = np.linalg.solve(among_known, logarithms) @ covariance[known]
    return columns
