"""What a set of timing samples says."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """The median, its 95% confidence interval, and the interquartile range over the median."""

    time_us: float
    interval_us: tuple[float, float]
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Summary:
        ordered, count = sorted(samples), len(samples)
        # The count of samples below the true median is binomial, whatever their distribution.
        outside = 0
        while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
            outside += 1
        low, median, high = statistics.quantiles(ordered, n=4, method="inclusive")
        interval = (round(ordered[outside], 4), round(ordered[-1 - outside], 4))
        return cls(round(median, 4), interval, round((high - low) / median, 4))

    def mean_with(self, other: Summary) -> Summary:
        low, high = map(statistics.fmean, zip(self.interval_us, other.interval_us, strict=True))
        return Summary((self.time_us + other.time_us) / 2, (low, high), max(self.spread, other.spread))
