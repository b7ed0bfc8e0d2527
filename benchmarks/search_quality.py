"""Replay recorded search spaces through the tuner's search loop, and report how near the optimum it gets.

A file is a CSV, gzipped or not, with a column per knob and then `time_ms`, which is empty where the config failed.
A combination with no row is invalid, and an empty cell is a knob that the row's `strategy` lacks.
The last line printed is JSON: the mean share of the optimum by budget.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import statistics
from pathlib import Path
from typing import Any

from autotune.core.space import Branch, Config, Space, config_key
from autotune.manifest.options import SAMPLERS
from autotune.search import Search

BATCH = 8


class RecordedSpace:
    def __init__(self, path: Path) -> None:
        self.name = path.name.removesuffix(".gz").removesuffix(".csv")
        with gzip.open(path, "rt", newline="") if path.suffix == ".gz" else path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        if not any(row.get("time_ms") for row in rows):
            raise ValueError(f"{path} has no row with a time_ms")
        configs = [{name: parse_value(row[name]) for name in row if row[name] and name != "time_ms"} for row in rows]
        by_strategy: dict[Any, list[Config]] = {}
        for config in configs:
            by_strategy.setdefault(config.get("strategy"), []).append(config)
        self.space = Space([Branch.from_configs(each) for each in by_strategy.values()])
        self.times_us = {
            config_key(config): 1000 * float(row["time_ms"]) if row["time_ms"] else None
            for config, row in zip(configs, rows, strict=True)
        }
        self.optimum_us = min(time for time in self.times_us.values() if time is not None)


def parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def replay(recorded: RecordedSpace, sampler: str, seed: int, budget: int) -> list[float]:
    """The optimum's time over each trial's."""
    search = Search(recorded.space, budget=budget, seed=seed, sampler=sampler, early_stop=False)
    shares = []
    while search.stop_reason is None:
        for config in search.ask(BATCH):
            time_us = recorded.times_us[config_key(config)]
            search.tell(config, time_us)
            shares.append(0.0 if time_us is None else recorded.optimum_us / time_us)
    return shares


def best_shares(recorded: RecordedSpace, sampler: str, seed: int, budgets: list[int]) -> list[float]:
    if len(recorded.times_us) <= max(budgets):
        return [max(replay(recorded, sampler, seed, budget)) for budget in budgets]
    # Unless the space is enumerated or stopped early, no choice depends on the budget: a short run starts a long one.
    shares = replay(recorded, sampler, seed, max(budgets))
    return [max(shares[:budget]) for budget in budgets]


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
    arguments = parser.parse_args()
    try:
        spaces = [RecordedSpace(path) for path in arguments.files]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    budgets = arguments.budgets
    print_row("space", [f"{name} {budget}" for name in (arguments.sampler, "random") for budget in budgets])
    table = []
    for recorded in spaces:
        found = column_means([best_shares(recorded, arguments.sampler, seed, budgets) for seed in seeds])
        table.append(found + [random_search(recorded, budget) for budget in budgets])
        print_row(recorded.name, [f"{share:.3f}" for share in table[-1]])
    means = column_means(table)
    print_row("mean", [f"{share:.3f}" for share in means])
    print(json.dumps({str(budget): round(share, 4) for budget, share in zip(budgets, means, strict=False)}))


if __name__ == "__main__":
    main()
