"""Replay recorded search spaces through the tuner's search loop, and report how near the optimum it gets.

A file is a CSV, gzipped or not, with a column per knob and then `time_ms`, which is empty where the config failed.
A combination with no row is invalid, and an empty cell is a knob that the row's `strategy` lacks.
Columns after `time_ms` are optional: the program's features, such as `program.registers`, and `default`, which is 1
for each strategy's default config.
The last line printed is JSON: the mean share of the optimum by budget.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.core.space import Branch, Config, Space, config_key
from autotune.manifest.options import SAMPLERS
from autotune.search import PROGRAM_FEATURES, Observation, Prior, Search

FEATURE_COLUMNS = {name: f"program.{name}" for name in PROGRAM_FEATURES}  # a knob may be called `threads` too
BATCH = 16  # builders. The model itself hands out rounds of 8
BUILD_TIME_SPREAD = 0.4  # of its logarithm


class RecordedSpace:
    def __init__(self, path: Path) -> None:
        self.name = path.name.removesuffix(".gz").removesuffix(".csv")
        with gzip.open(path, "rt", newline="") if path.suffix == ".gz" else path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        if not any(row.get("time_ms") for row in rows):
            raise ValueError(f"{path} has no row with a time_ms")
        knobs = list(rows[0])[: list(rows[0]).index("time_ms")]
        configs = [{name: parse_value(row[name]) for name in knobs if row[name]} for row in rows]
        extras = [{name: text for name, text in row.items() if text and name not in knobs} for row in rows]
        self.features = {
            config_key(config): {name: float(extra[each]) for name, each in FEATURE_COLUMNS.items() if each in extra}
            for config, extra in zip(configs, extras, strict=True)
        }
        self.defaults = [config for config, extra in zip(configs, extras, strict=True) if extra.get("default") == "1"]
        by_strategy: dict[Any, list[Config]] = {}
        for config in configs:
            by_strategy.setdefault(config.get("strategy"), []).append(config)
        self.space = Space([Branch.from_configs(each) for each in by_strategy.values()])
        self.times_us = {
            config_key(config): 1000 * float(row["time_ms"]) if row["time_ms"] else None
            for config, row in zip(configs, rows, strict=True)
        }
        self.optimum_us = min(time for time in self.times_us.values() if time is not None)

    def share(self, result: Observation) -> float:
        return 0.0 if result.time_us is None else self.optimum_us / result.time_us


def parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def replay(
    recorded: RecordedSpace, pending: int = 0, priors: Sequence[Prior] = (), seed: int = 0, **options: Any
) -> list[Observation]:
    """The results, in the order of asking. They come in whole batches, or else one by one from `pending` builders."""
    search = Search(recorded.space, seed=seed, **options)
    search.learn_from(priors)
    rng, now, results = random.Random(seed), 0.0, []
    building: list[tuple[float, Observation]] = []
    while building or search.stop_reason is None:
        while configs := search.ask(pending - len(building) if pending else BATCH):
            for config in configs:
                key = config_key(config)
                results.append(Observation(config, recorded.times_us[key], recorded.features[key]))
                building.append((now + rng.lognormvariate(0, BUILD_TIME_SPREAD) if pending else now, results[-1]))
            if not pending:
                break
        building.sort(key=lambda build: build[0])
        now = building[0][0]
        while building and building[0][0] == now:
            result = building.pop(0)[1]
            search.tell(result.config, result.time_us, result.features)
    return results


def best_shares(recorded: RecordedSpace, budgets: list[int], **options: Any) -> list[float]:
    def shares(budget: int) -> list[float]:
        return list(map(recorded.share, replay(recorded, budget=budget, early_stop=False, **options)))

    if len(recorded.times_us) <= max(budgets):
        return [max(shares(budget)) for budget in budgets]
    # Unless the space is enumerated or stopped early, no choice depends on the budget: a short run starts a long one.
    longest = shares(max(budgets))
    return [max(longest[:budget]) for budget in budgets]


def random_search(recorded: RecordedSpace, budget: int) -> float:
    """The exact mean share of the optimum after `budget` distinct random configs."""
    times = recorded.times_us.values()
    shares = sorted((0.0 if time is None else recorded.optimum_us / time for time in times), reverse=True)
    mean, none_better_drawn = 0.0, 1.0
    for rank, share in enumerate(shares):
        drawn = min(1.0, budget / (len(shares) - rank))
        mean += none_better_drawn * drawn * share
        none_better_drawn *= 1 - drawn
    return mean


def column_means(rows: list[list[float]]) -> list[float]:
    return [statistics.fmean(column) for column in zip(*rows, strict=True)]


def print_row(name: str, cells: list[str]) -> None:
    print(f"{name:<24}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--sampler", choices=SAMPLERS, default="model")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--budgets", type=int, nargs="+", default=[64, 128])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--pending", type=int, help="add columns for this many builders, which are never left idle")
    parser.add_argument("--from-default", action="store_true", help="add columns for a start from the default configs")
    arguments = parser.parse_args()
    try:
        spaces = [RecordedSpace(path) for path in arguments.files]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    budgets = arguments.budgets
    if arguments.from_default and (lacking := [each.name for each in spaces if not each.defaults]):
        parser.error(f"no row is marked as a default in {', '.join(lacking)}")
    names = [arguments.sampler, "random", *["pending"] * bool(arguments.pending), *["default"] * arguments.from_default]
    print_row("space", [f"{name} {budget}" for name in names for budget in budgets])

    def scores(recorded: RecordedSpace, **options: Any) -> list[float]:
        runs = [best_shares(recorded, budgets, sampler=arguments.sampler, seed=seed, **options) for seed in seeds]
        return column_means(runs)

    table = []
    for recorded in spaces:
        table.append(scores(recorded) + [random_search(recorded, budget) for budget in budgets])
        table[-1] += scores(recorded, pending=arguments.pending) if arguments.pending else []
        table[-1] += scores(recorded, first=recorded.defaults) if arguments.from_default else []
        print_row(recorded.name, [f"{share:.3f}" for share in table[-1]])
    means = column_means(table)
    print_row("mean", [f"{share:.3f}" for share in means])
    print(json.dumps({str(budget): round(share, 4) for budget, share in zip(budgets, means, strict=False)}))


if __name__ == "__main__":
    main()
