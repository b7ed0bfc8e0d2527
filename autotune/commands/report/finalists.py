"""What a winner's file says of its finals, for `show` and the report."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from ...backends.resources import peaks
from ...core.errors import AutotuneError
from ...core.space import Config
from ...core.text import number
from ...core.workload import doublings_apart, middle_around
from ...store.binaries import Binary
from ...store.validity import fits
from ...store.winners import Winner, Winners
from ..cache.inventory import WinnerKernels

AS_GOOD = 1.03  # as in `tuning/finals.py`
_SHARED = "it is within 3% of the best, and had won a neighbouring range of sizes, so the two share a binary"
_DEFENDED = "it was the winner before, and a challenger's 95% interval must lie wholly below a winner's"
_RULED_OUT = "the faster one is the default config, which the manifest's `space` ruled out"


def binary_of(kernels: WinnerKernels | None, config: Config) -> Binary | None:
    with suppress(AutotuneError):  # the template may no longer take a finalist's config
        return kernels.binary(config) if kernels else None
    return None


def with_resources(winner: Winner, kernels: WinnerKernels | None) -> list[dict[str, Any]]:
    """Each finalist's config and times, and what it takes of a card, if its file or its binary says."""
    found = []
    for finalist in winner.finalists:
        config, launches = finalist["config"], finalist.get("launches", [])
        if not launches and kernels and kernels.device.kind == "cuda" and _may_be_built(kernels, config):
            is_usable = config in kernels.configs or fits(winner, config, kernels.op, kernels.workload, kernels.device)
            binary = binary_of(kernels, config) if is_usable else None
            launches = binary.descriptor.get("launches", []) if binary else []
        times = {name: finalist.get(name) for name in ("config", "time_us", "interval_us", "between_us")}
        found.append({**times, **peaks(launches), "launches": launches})
    return found


def _may_be_built(kernels: WinnerKernels, config: Config) -> bool:
    """It traces nothing, and costs far less than `fits`."""
    with suppress(Exception):  # from the template's callbacks, at a config that it no longer takes
        return kernels.binaries.folder.is_dir() and kernels.binaries.programs.may_be_stored(kernels.request(config))
    return False


def why_not_fastest(winner: Winner, kernels: WinnerKernels | None) -> str | None:
    """The file has no reason. But its finalists are in the order in which they were judged, and few rules can apply."""
    timed = [each for each in winner.finalists if each.get("time_us") and each.get("interval_us")]
    judged, middle = partial(judged_us, winner), middle_timed(winner)
    own, fastest = winner.finalist(winner.config), min(timed, key=judged, default=None)
    if own is None or own not in timed or fastest is None or judged(fastest) >= judged(own):
        return None
    gap, ahead = number(judged(own) - judged(fastest), " µs"), timed[: timed.index(own)]
    opening = f"{'On the mean of the two sizes, the' if middle else 'The'} winner is {gap} behind the fastest finalist"
    if fastest not in ahead:
        return (
            f"{opening} in a run of calls. They were also timed one call at a time, as a model calls them, "
            "and there that finalist fell at least as far behind the best. The smallest gap wins."
        )
    is_near = bool(winner.sizes) and any(judged(own) <= AS_GOOD * judged(each) for each in ahead)
    rules = {
        _SHARED: is_near,
        # The intervals of a mean are not stored.
        _DEFENDED: bool(middle) or any(own["interval_us"][0] <= each["interval_us"][1] for each in ahead),
        _RULED_OUT: fastest["time_us"] == winner.default_us,
    }
    reasons = [_SHARED] if is_near and _had_won_beside(winner, kernels) else [why for why in rules if rules[why]]
    if len(reasons) == 1:
        return f"{opening}, but {reasons[0]}."
    return f"{opening}. " + (f"Either {'; or '.join(reasons)}." if reasons else "Its file does not show why.")


def judged_us(winner: Winner, finalist: dict[str, Any]) -> float:
    """One that is not valid in the middle of its range is charged there as the search charges it."""
    growth = prod(middle_around(size) / size for size in winner.sizes.values()) if middle_timed(winner) else 1
    return float(finalist["time_us"] + (finalist.get("between_us") or max(growth, 1) * finalist["time_us"])) / 2


def _had_won_beside(winner: Winner, kernels: WinnerKernels | None) -> bool:
    others = Winners(kernels.binaries.cache_dir).in_all_ranges(kernels.workload, kernels.device) if kernels else []
    beside = (each for each in others if doublings_apart(each.sizes, winner.sizes) == 1)
    return any(each.config == winner.config and each.tuned_at <= winner.tuned_at for each in beside)


def middle_timed(winner: Winner) -> str | None:
    """The sizes of its finalists' `between_us`, if they have any."""
    if not any(each.get("between_us") for each in winner.finalists):
        return None
    return describe_sizes({name: middle_around(size) for name, size in winner.sizes.items()})


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def sizes_timed(winner: Winner) -> str | None:
    """For a workload with dynamic sizes."""
    if not winner.sizes:
        return None
    ends = winner.workload.get("ranges", {}).items()
    ranges = " and ".join(f"{name} from {least} to {most}" for name, (least, most) in ends if least < most)
    note = f"Its times are at {describe_sizes(winner.sizes)}" + f", and it is the winner for {ranges}" * bool(ranges)
    if middle := middle_timed(winner):
        return f"{note}. Each config was also timed at {middle}, and judged by the mean of the two."
    return f"{note}."
