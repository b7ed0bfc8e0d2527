"""How many samples to take of each contender, and in which order."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from .timer import Sampler

Key = TypeVar("Key")

_CLEARLY_SLOW = 1.25
_SAMPLES = 9
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUND_SECONDS = 11, 41, 0.25


def quick_time(sampler: Sampler, best_us: float | None, before_each: Callable[[], None]) -> float:
    """A candidate whose best sample is clearly slow gets two; any other gets nine."""
    samples: list[float] = []
    while len(samples) < _SAMPLES and not (len(samples) >= 2 and best_us and min(samples) > _CLEARLY_SLOW * best_us):
        before_each()
        samples.append(sampler())
    return statistics.median_low(samples)


def interleave(
    samplers: Mapping[Key, Sampler], before_each: Callable[[Key], None], is_rough: bool = False
) -> dict[Key, list[float]]:
    """Samples taken in rounds of shuffled order, so that drift in clocks or load falls on all contenders alike."""
    samples: dict[Key, list[float]] = {key: [] for key in samplers}
    order, shuffler, start = list(samplers), random.Random(0), time.monotonic()
    for done in range(_FEWEST_ROUNDS if is_rough else _MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() - start > _ROUND_SECONDS:
            break
        shuffler.shuffle(order)
        for key in order:
            before_each(key)
            samples[key].append(samplers[key]())
    return samples
