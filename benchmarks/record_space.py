"""Time every valid config of each manifest's one workload, and write the spaces as search_quality.py reads them.

All are tuned in one run, so that every core builds. A space is written beside its manifest, as NAME.csv.gz.
"""

import argparse
import csv
import gzip
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from search_quality import FEATURE_COLUMNS

import autotune
from autotune.core.device import Device, choose
from autotune.core.space import Config, config_key
from autotune.manifest.loading import Entry, load
from autotune.store.trials import TrialLog, by_config


def entry_of(manifest: Path, device: Device) -> Entry:
    entries = load(manifest, device).entries
    if len(entries) != 1:
        raise SystemExit(f"{manifest} must list one workload, and lists {len(entries)}")
    return entries[0]


def write(entry: Entry, configs: list[Config], device: Device, cache_dir: Path, output: Path) -> bool:
    """False, and no file, if any config has had no trial."""
    op, workload = entry.op, entry.workload
    trials = by_config(TrialLog(cache_dir, device.name, op.name, workload.key).read())
    if missing := sum(config_key(config) not in trials for config in configs):
        print(f"{output} is not written: {missing} of {len(configs)} configs have had no trial", file=sys.stderr)
        return False
    defaults, knobs = list(op.default_configs(workload, device)), {knob: None for each in configs for knob in each}
    with gzip.open(output, "wt", newline="") as file:
        writer = csv.DictWriter(file, [*knobs, "time_ms", *FEATURE_COLUMNS.values(), "default"])
        writer.writeheader()
        for config in configs:
            trial = trials[config_key(config)]
            row = {knob: int(value) if isinstance(value, bool) else value for knob, value in config.items()}
            time_ms = "" if trial.time_us is None else f"{trial.time_us / 1000:.6f}"
            features = {FEATURE_COLUMNS[name]: value for name, value in trial.features.items()}
            writer.writerow({**row, "time_ms": time_ms, **features, "default": int(config in defaults)})
    default = trials.get(config_key(op.default_config(workload, device) or {}))
    best = min((trial.time_us for trial in trials.values() if trial.time_us), default=None)
    summary = {"configs": len(configs), "best_us": best, "default_us": default and default.time_us}
    print(json.dumps({"space": str(output), **summary}), flush=True)
    return True


def main(outputs: dict[Path, Path], cache_dir: Path) -> bool:
    device = choose(None)
    entries = {manifest: entry_of(manifest, device) for manifest in outputs}
    spaces = {name: list(each.op.space(each.workload, device, each.overrides)) for name, each in entries.items()}
    budget = max(map(len, spaces.values())) + 1  # the default is timed too, even if the space leaves it out
    with suppress(KeyboardInterrupt):  # the finished ones are still written
        autotune.tune(list(outputs), cache_dir=cache_dir, trials=budget, sampler="grid", early_stop=False)
    written = [write(entries[name], spaces[name], device, cache_dir, output) for name, output in outputs.items()]
    return all(written)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="+", help="one may be followed by the .csv.gz file to write")
    parser.add_argument("--output-dir", type=Path, help="write the spaces here")
    parser.add_argument("--cache-dir", type=Path, help="keeps the trials, so that a run can be resumed")
    arguments = parser.parse_args()
    paths, folder = arguments.manifests, arguments.output_dir
    if len(paths) == 2 and paths[1].name.endswith(".csv.gz"):
        named = {paths[0]: paths[1]}
    else:
        named = {path: (folder or path.parent) / f"{path.stem}.csv.gz" for path in paths}
    for path in named.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        if not main(named, arguments.cache_dir or Path(temporary)):
            sys.exit(1)
