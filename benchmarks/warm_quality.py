"""Replay warm and cold searches of recorded spaces, with early stopping on, and compare what they find.

Each space is started from a cold search of each other space that has the same knobs. It is also started from its own,
after a made-up edit that changes every time. The last line printed is JSON: the worst ratio of warm to cold.
"""

from __future__ import annotations

import argparse
import copy
import json
import math
import random
import statistics
from pathlib import Path

from search_quality import RecordedSpace, print_row, replay

from autotune.core.space import config_key
from autotune.search import Observation, Prior
from autotune.store.winners import OTHER_DEVICE

BUDGET = 64
PRIOR_SEEDS = 10**6  # added to the seed, or the earlier search would have had this one's opening


def edited(recorded: RecordedSpace, change: float) -> RecordedSpace:
    """Each value of each knob gets a random factor. Together they move the times by about `change`."""
    result = copy.copy(recorded)
    result.times_us = {}
    effects: dict[str, float] = {}
    rng = random.Random(0)
    for config in recorded.space:
        values = [config_key({name: value}) for name, value in config.items()]
        effect = sum(effects.setdefault(value, rng.gauss(0, change)) for value in values) / math.sqrt(len(values))
        time_us = recorded.times_us[config_key(config)]
        result.times_us[config_key(config)] = time_us and time_us * math.exp(effect)
    result.optimum_us = min(filter(None, result.times_us.values()))
    return result


def knobs(recorded: RecordedSpace) -> set[str]:
    return {name for branch in recorded.space.branches for name in branch.knobs}


def summary(recorded: RecordedSpace, searches: list[list[Observation]]) -> tuple[float, float]:
    """The mean share of the optimum, and the mean trials."""
    shares = (max(map(recorded.share, results)) for results in searches)
    return statistics.fmean(shares), statistics.fmean(map(len, searches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--change", type=float, default=0.05, help="how far the edit moves the times")
    arguments = parser.parse_args()
    try:
        spaces = [RecordedSpace(path) for path in arguments.files]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    earlier = {each: [replay(each, seed=seed + PRIOR_SEEDS, budget=BUDGET) for seed in seeds] for each in spaces}
    ratios = []

    def compare(target: RecordedSpace, sources: dict[str, RecordedSpace], distance: float) -> None:
        if not sources:
            return
        cold, cold_trials = summary(target, [replay(target, seed=seed, budget=BUDGET) for seed in seeds])
        for name, source in sources.items():
            priors = ([Prior(results, distance, has_ended=True)] for results in earlier[source])
            searches = [replay(target, 0, each, seed, budget=BUDGET) for seed, each in zip(seeds, priors, strict=True)]
            warm, warm_trials = summary(target, searches)
            ratios.append(warm / cold)
            cells = [f"{cold:.3f}", f"{warm:.3f}", f"{ratios[-1]:.3f}", f"{cold_trials:.0f}", f"{warm_trials:.0f}"]
            print_row(target.name, [*cells, f"  {name}"])

    print_row("space", ["cold", "warm", "ratio", "cold trials", "warm trials", "from"])
    for target in spaces:
        others = {each.name: each for each in spaces if each is not target and knobs(each) == knobs(target)}
        compare(target, others, OTHER_DEVICE)
        compare(edited(target, arguments.change), {"before an edit": target}, 0.0)
    print(json.dumps({"worst_ratio": round(min(ratios), 4)}))


if __name__ == "__main__":
    main()
