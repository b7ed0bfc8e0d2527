"""Time every valid config of one workload, and write the space as search_quality.py reads it."""

import argparse
import csv
import gzip
import json
import tempfile
from pathlib import Path

import autotune
from autotune.core.device import choose
from autotune.core.space import config_key
from autotune.manifest.loading import load
from autotune.store.trials import TrialLog, by_config


def main(manifest: Path, output: Path, cache_dir: Path) -> None:
    device = choose(None)
    entries = load(manifest, device).entries
    if len(entries) != 1:
        raise SystemExit(f"{manifest} must list one workload, and lists {len(entries)}")
    op, workload = entries[0].op, entries[0].workload
    configs = list(op.space(workload, device, entries[0].overrides))
    budget = len(configs) + 1  # the default is timed too, even if the space leaves it out
    autotune.tune(manifest, cache_dir=cache_dir, trials=budget, sampler="grid", early_stop=False)
    trials = by_config(TrialLog(cache_dir, device.name, op.name, workload.key).read()).values()
    times = {config_key(trial.config): trial.time_us for trial in trials}
    defaults = op.default_configs(workload, device)
    with gzip.open(output, "wt", newline="") as file:
        writer = csv.DictWriter(file, [*{knob: None for config in configs for knob in config}, "time_ms", "default"])
        writer.writeheader()
        for config in configs:
            row = {knob: int(value) if isinstance(value, bool) else value for knob, value in config.items()}
            time_us = times[config_key(config)]
            row["default"] = int(config in defaults)
            writer.writerow(row | {"time_ms": "" if time_us is None else f"{time_us / 1000:.6f}"})
    best = min(filter(None, times.values()))
    default = times.get(config_key(op.default_config(workload, device) or {}))
    print(json.dumps({"configs": len(configs), "best_us": best, "default_us": default}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("output", type=Path, help="a .csv.gz file")
    parser.add_argument("--cache-dir", type=Path, help="keeps the trials, so that a run can be resumed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.manifest, arguments.output, arguments.cache_dir or Path(temporary))
