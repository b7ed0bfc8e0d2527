"""Two configs that serve all untuned ranges of a product between them.

A range's own default is a good start for its search. But a layer's backward pass has two products, and a model that
meets many lengths would build up to ten kernels for each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise
from typing import Any

from autotune import Device, Workload

from ...pieces.hopper import defaults
from ...pieces.hopper.tiling import KNOBS
from ..layouts import for_tma
from ..problem import ROLES, Problem
from . import configs, ring_configs

Default = Callable[[Workload, Device], dict[str, Any] | None]
Knobs = tuple[tuple[str, Any], ...]
Estimates = Callable[[Workload, Device], Iterator[tuple[Knobs, float]]]
"""A strategy's valid configs, with their cycles. It gives none at a size that another strategy serves."""

_ENDS = tuple(2**power for power in range(1, 15))  # of the ranges that count
_SHORT = 512


def _is_for_tma(workload: Workload, device: Device) -> bool:
    """TMA cannot take the least depths, so the config that does serves all the short ones."""
    if workload.op not in ROLES:  # a fused op has no other strategy
        return ring_configs.covers(workload, device)
    problem = Problem.of(workload)
    is_short = problem.varies == "depth" and problem.depth <= _SHORT
    return ring_configs.covers(workload, device) and not (is_short or configs.is_better_in_place(workload))


def _is_miss(workload: Workload) -> bool:
    return workload.varies and not workload.is_ranged


def with_tma(default: Default) -> Default:
    """A template's `default`, which leaves to `mma` the misses that are its own."""
    return lambda workload, device: (
        None if _is_miss(workload) and not _is_for_tma(workload, device) else default(workload, device)
    )


def of_ring(workload: Workload, device: Device) -> Iterator[tuple[Knobs, float]]:
    if _is_for_tma(workload, device):
        for best in defaults.candidates(ring_configs.product_of(workload), device, may_swap=True):
            for tiling in dict.fromkeys([best, best._replace(swizzle=1)]):  # strips are valid only for many tiles
                yield tuple((name, getattr(tiling, name)) for name in KNOBS), defaults.cycles(tiling)


def of_mma(workload: Workload, device: Device) -> Iterator[tuple[Knobs, float]]:
    if not _is_for_tma(replace(workload, tensors={**workload.tensors, **for_tma(workload)}), device):
        yield from ((tuple(knobs.items()), cycles) for knobs, cycles in configs.mma_estimates(workload, device))


def of_fma(workload: Workload, device: Device) -> Iterator[tuple[Knobs, float]]:
    return ((tuple(knobs.items()), cycles) for knobs, cycles in configs.fma_estimates(workload, device))


def shared(default: Default, estimates: Estimates) -> Default:
    """A template's `default`, which gives a miss one of the two."""
    planned: dict[tuple[str, Device], dict[int, Knobs]] = {}

    def by_end(workload: Workload, device: Device) -> dict[int, Knobs]:
        cycles = {end: dict(estimates(workload.resized(lambda *_, end=end: end), device)) for end in _ENDS}
        own = {end: each for end, each in cycles.items() if each}
        is_alone = len(own) == len(_ENDS)  # else another strategy has the other end
        return dict(zip(own, _fewest(list(own.values()), 2 if is_alone else 1), strict=True))

    def for_a_miss(workload: Workload, device: Device) -> dict[str, Any] | None:
        if _is_miss(workload):
            ((_, end),) = workload.ranges.values()
            if (name := (workload.key, device)) not in planned:
                planned[name] = by_end(workload, device)
            knobs = planned[name].get(min(max(end, _ENDS[0]), _ENDS[-1]))
            if knobs and (end <= _ENDS[-1] or knobs in dict(estimates(workload, device))):
                return dict(knobs)
        return default(workload, device)

    return for_a_miss


def _fewest(ranges: Sequence[dict[Knobs, float]], wanted: int) -> list[Knobs]:
    """A config for each range, such that neighbours share: `wanted` in all, or more if those cannot be valid."""
    losses = list(map(_losses, ranges))

    @cache
    def best(start: int, stop: int) -> tuple[float, Knobs]:
        run = losses[start:stop]
        valid = set(run[0]).intersection(*run)
        return min(((sum(each[knobs] for each in run), knobs) for knobs in valid), default=(math.inf, ()))

    def total(runs: Sequence[tuple[int, int]]) -> float:
        return sum(best(*run)[0] for run in runs)

    for count in range(min(wanted, len(ranges)), len(ranges) + 1) if ranges else ():
        cuts = combinations(range(1, len(ranges)), count - 1)
        runs = min((list(pairwise([0, *each, len(ranges)])) for each in cuts), key=total)
        if total(runs) < math.inf:
            return [best(start, stop)[1] for start, stop in runs for _ in range(start, stop)]
    return []


def _losses(cycles: dict[Knobs, float]) -> dict[Knobs, float]:
    """Squares, so that no range is left far behind."""
    least = min(cycles.values())
    return {knobs: math.log(each / least) ** 2 for knobs, each in cycles.items()}
