"""When more trials are unlikely to pay."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotune.search.observations import Observation
from autotune.search.warm_start import Trust

FLOOR_MARGIN = 1.02
PROGRESS = 1.02
"""A smaller gain than this may be timing noise, and does not renew the patience."""
LEAST_AND_PATIENCE = {
    Trust.NONE: (6.0, 4.0),
    Trust.WINNERS: (3.0, 2.0),
    Trust.PARTIAL: (2.0, 1.25),
    Trust.FULL: (1.5, 0.75),
}
"""In eighths of the budget: the fewest trials, and the trials since the last progress."""


def at_floor(results: Sequence[Observation], floor_us: float | None) -> bool:
    return floor_us is not None and any(
        result.time_us is not None and result.time_us <= floor_us * FLOOR_MARGIN for result in results
    )


def trials_to_converge(results: Sequence[Observation], *, budget: int, start: int, trust: Trust) -> int:
    """The number of results at which the search has converged, unless one of them improves on the best.

    Patience is counted from result number `start` at the earliest.
    """
    best, last_progress = math.inf, 0
    for number, result in enumerate(results, 1):
        if result.time_us is not None and result.time_us * PROGRESS < best:
            best, last_progress = result.time_us, number
    if not last_progress:
        return budget
    # A larger budget asks for a more thorough search.
    unit = max(8, budget // 8)
    least, patience = LEAST_AND_PATIENCE[trust]
    return round(max(least * unit, max(last_progress, start) + patience * unit))
