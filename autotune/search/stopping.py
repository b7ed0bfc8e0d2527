"""When more trials are unlikely to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotune.search.observations import Observation

FLOOR_MARGIN = 1.02
PROGRESS = 1.02
"""A smaller gain than this may be timing noise, and does not renew the patience."""
LEAST, PATIENCE = 6, 4
"""In eighths of the budget: the fewest trials of a cold search, and its trials since the last progress."""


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
    # A larger budget asks for a more thorough search.
    unit = effort * max(8, budget // 8)
    return round(max(LEAST * unit, max(last_progress, start) + PATIENCE * unit))
