"""What `--ray local` adds to a run, at its start and for each workload. It uses the CPU back end, and needs no card.

Each run is a new process with an empty cache, one builder and two trials for each workload, so that neither way
overlaps its work. The cost of a workload is the slope between a short run and a long one.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FEW, MANY, REPEATS = 2, 18, 3
DRIVER = """
import json, sys, time, autotune
tune = autotune.tune
wall, own = time.monotonic(), time.process_time()
results = tune("m.yaml", device="cpu", threads=1, jobs=1, trials=2, cache_dir="cache", ray=sys.argv[1] or None)
assert {each.status for each in results} == {"tuned"}, results
print(json.dumps([time.monotonic() - wall, time.process_time() - own]))
"""


def seconds(count: int, ray: str) -> list[float]:
    """On the clock, and of the driver's own processor time."""
    rows = [{"input_shape": [4096 * (1 + index)]} for index in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.yaml").write_text(json.dumps({"sigmoid": {"workloads": rows}}))
        return json.loads(subprocess.check_output([sys.executable, "-c", DRIVER, ray], cwd=folder).splitlines()[-1])


def fit(ray: str) -> dict[str, float]:
    few, many = seconds(FEW, ray), seconds(MANY, ray)
    wall, own = ((long - short) / (MANY - FEW) for short, long in zip(few, many, strict=True))
    return {"start_s": few[0] - FEW * wall, "workload_s": wall, "driver_s_per_workload": own}


if __name__ == "__main__":
    rounds = [{"local": fit(""), "ray": fit("local")} for _ in range(REPEATS)]
    for way, first in rounds[0].items():
        medians = {name: round(statistics.median(each[way][name] for each in rounds), 3) for name in first}
        print(json.dumps({"way": way, **medians}))
