"""What a workload loses by not being tuned: `nearest`, the default and the generic kernel against its own winner.

The cache folder is not changed; the manifest is tuned in a copy. Shapes that it already holds have no `nearest`.
"""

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
from autotune.runtime.selection import choices
from autotune.runtime.settings import Settings


def main(manifest: Path, cache_dir: Path, copy: Path) -> None:
    shutil.copytree(cache_dir, copy, ignore=shutil.ignore_patterns("locks"))
    device, shares = choose(None), {}
    results = autotune.tune(manifest, cache_dir=copy, progress=False)
    for entry, result in zip(load(manifest, device).entries, results, strict=True):
        op, workload = entry.op, entry.workload
        nearest = next(choices(op, workload, device, Settings(cache_dir, "nearest", allow_torch=False), "nearest"))
        configs = {"tuned": result.config, "default": op.default_config(workload, device)}
        configs |= {} if nearest.source == "exact" else {"nearest": nearest.config}
        configs |= dict(zip(["generic"], op.default_configs(workload, device, generic=True), strict=False))
        times = retime(entry, device, {name: (config, copy) for name, config in configs.items()})
        own = {name: round(times["tuned"] / time, 3) for name, time in times.items() if name != "tuned"}
        print(f"{op.name} {entry.id:32} {times['tuned']:8.2f} µs tuned; share of its speed: {own}", flush=True)
        for name, share in own.items():
            shares.setdefault(name, []).append(share)
    summary = {name: {"mean": statistics.geometric_mean(each), "worst": min(each)} for name, each in shares.items()}
    print(json.dumps(summary))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--cache-dir", type=Path, required=True)
    arguments = parser.parse_args()
    os.environ["AUTOTUNE_SHIPPED_WINNERS"] = "0"  # they hold these shapes
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.manifest, arguments.cache_dir.absolute(), Path(temporary, "cache"))
