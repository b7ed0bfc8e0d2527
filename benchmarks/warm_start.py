"""Trials that a manifest takes with warm starts and with each workload tuned cold, and how the winners compare."""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from retiming import retime

import autotune
from autotune.core.device import choose
from autotune.manifest.loading import load


def main(manifest: Path, folder: Path) -> None:
    cold = autotune.tune(manifest, cache_dir=folder / "cold", warm_start=False, progress=False)
    print(f"cold: {sum(each.trials_run for each in cold)} trials", flush=True)
    shutil.copytree(folder / "cold" / "binaries", folder / "warm" / "binaries")  # saves builds, and teaches nothing
    warm = autotune.tune(manifest, cache_dir=folder / "warm", progress=False)
    device, ratios = choose(None), []
    for entry, first, second in zip(load(manifest, device).entries, cold, warm, strict=True):
        times = retime(
            entry, device, {"cold": (first.config, folder / "warm"), "warm": (second.config, folder / "warm")}
        )
        ratios.append(times["warm"] / times["cold"])
        print(f"{entry.id:32} trials {first.trials_run:3} cold, {second.trials_run:3} warm;", end=" ")
        print(f"winner {times['cold']:8.2f} µs cold, {times['warm']:8.2f} µs warm ({ratios[-1]:.3f})", flush=True)
    trials = {
        "cold_trials": sum(each.trials_run for each in cold),
        "warm_trials": sum(each.trials_run for each in warm),
    }
    print(json.dumps({**trials, "mean_time_ratio": statistics.geometric_mean(ratios), "worst_time_ratio": max(ratios)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave both caches")
    arguments = parser.parse_args()
    os.environ["AUTOTUNE_SHIPPED_WINNERS"] = "0"  # they hold these shapes
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.manifest, arguments.keep or Path(temporary))
