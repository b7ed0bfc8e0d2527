"""What a search learns from: its own results, and those of related workloads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.core.space import Config

PROGRAM_FEATURES = ("shared_bytes", "registers", "spill_bytes", "threads", "blocks", "waves")


@dataclass(frozen=True)
class Observation:
    """One trial's result. `time_us` is None where the config failed to build, run or pass the check."""

    config: Config
    time_us: float | None
    features: Mapping[str, float] = field(default_factory=dict)
    """What is known of its program, by the names in `PROGRAM_FEATURES`. Any may be missing."""
    is_free: bool = False
    """It cost no build and no timing: it has another config's program, or cannot launch."""


@dataclass(frozen=True)
class Prior:
    """Another workload's results, or this one's under an older template.

    The observations may be just the winner, and may hold configs or knobs that this space lacks. `distance` is 0 for
    the same workload, and grows by about 1 for each doubling of a dimension or other difference.
    """

    observations: Sequence[Observation]
    distance: float
    has_ended: bool = False
    """Whether its search is known to be over, so that its best config is a winner however few the observations."""


def relative_speeds(observations: Sequence[Observation]) -> np.ndarray:
    """The best time over each time: 1 for the fastest, 0 for a failure."""
    speeds = np.array([0.0 if seen.time_us is None else 1 / max(seen.time_us, 1e-9) for seen in observations])
    return speeds / speeds.max() if speeds.any() else speeds
