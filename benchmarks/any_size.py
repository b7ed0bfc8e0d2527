"""What a product loses by being tuned for 1 to 8,192 rows at once, at twelve sizes that were not tuned.

One cache gets a single manifest row with a range, and another a winner for each of the twelve sizes. `autotune bench`
then times those sizes with both. The exit status is 1 unless the range is within 1.1 on the geometric mean, and within
1.3 at each size. It takes a few minutes on a GPU with 16 cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = (3, 7, 12, 24, 50, 100, 197, 384, 777, 1500, 3000, 6000)
MOST_MEAN, MOST = 1.1, 1.3


def autotune(*arguments: object) -> None:
    environment = os.environ | {"AUTOTUNE_SHIPPED_WINNERS": "0"}
    subprocess.run([sys.executable, "-m", "autotune", *map(str, arguments)], check=True, env=environment)


def times(folder: Path, name: str, tuned: Path, timed: Path, flags: list[str]) -> list[float]:
    autotune("tune", tuned, "--cache-dir", folder / name, *flags)
    autotune("bench", timed, "--cache-dir", folder / name, "--baseline", "eager", "-o", path := folder / f"{name}.json")
    results = json.loads(path.read_text())["workloads"]
    if untuned := [each["id"] for each in results if each["source"] != "exact"]:
        sys.exit(f"no winner served {', '.join(untuned)}")
    return [each["time_us"] for each in results]


def main(folder: Path, layer: str, sizes: list[int], flags: list[str]) -> bool:
    ranged, fixed = folder / "ranged.yaml", folder / "fixed.yaml"
    for path, rows in ((ranged, f"1..{1 << (max(sizes) - 1).bit_length()}"), (fixed, sizes)):
        path.write_text(f"linear:\n  workloads:\n    - {{{layer}, sweep: {{m: {rows}}}}}\n")
    shared, own = times(folder, "ranged", ranged, fixed, flags), times(folder, "fixed", fixed, fixed, flags)
    ratios = [first / second for first, second in zip(shared, own, strict=True)]
    for size, first, second, ratio in zip(sizes, shared, own, ratios, strict=True):
        print(f"{size:5} rows: {first:9.2f} µs with its range's winner, {second:9.2f} µs with its own: {ratio:.3f}")
    mean = statistics.geometric_mean(ratios)
    print(json.dumps({"mean": round(mean, 3), "worst": round(max(ratios), 3)}))
    return mean <= MOST_MEAN and max(ratios) <= MOST


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `autotune tune`.")
    parser.add_argument("--layer", default="k: 4096, n: 4096, dtypes: [float16]", help="the other keys of the row")
    parser.add_argument("--sizes", type=int, nargs="+", default=list(SIZES))
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(0 if main(Path(temporary), arguments.layer, arguments.sizes, others) else 1)
