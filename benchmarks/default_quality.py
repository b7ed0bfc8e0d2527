"""How near to their winners' speed the defaults come, on a seeded sample of linear layers and convolutions.

Each shape is tuned forward and for both gradients, and its default is timed in the same finals as its winner. The
exit status is 1 if the geometric mean is below 0.85. Report a seed that the defaults were not fitted to.

With --fit it needs no GPU. It reads the trials that an earlier run with the same flags left in --cache-dir, fits the
constants of kernels/pieces/hopper/defaults.py to half of the shapes, and judges old and new on the other half.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
from autotune_kernels.convolution.cuda.dense import im2col_configs
from autotune_kernels.convolution.problem import problem_of
from autotune_kernels.matmul.cuda import ring_configs
from autotune_kernels.pieces.hopper import defaults
from autotune_kernels.pieces.hopper.tiling import Tiling
from scipy.optimize import least_squares

import autotune
from autotune.core.architectures import typical_card
from autotune.manifest.loading import load
from autotune.store.trials import TrialLog, by_config

LEAST_SHARE = 0.85
MOST_FLOPS, MOST_ELEMENTS = 2e11, 2**26  # a longer product is limited by power, and its times scatter
CONTENDING = 2.0  # of the best time: the model need not tell how bad a bad config is
OVERHEAD = 6500  # cycles that any launch takes; the model leaves them out, since they change no order
CAUTION = 0.3  # holds a constant that the trials say little about near its old value
# The first sets the scale, and the others are not the model's.
UNFITTED = ("_SUMS_PER_CYCLE", "_LEAST_TRIMMED_STEPS", "_GUESSES", "_ALIKE")
PRODUCTS = {"ring": ring_configs.product_of, "im2col": lambda workload: im2col_configs.product_of(problem_of(workload))}

Timings = Sequence[tuple[Tiling, float]]
"""Of one workload."""


def log_uniform(rng: random.Random, least: int, most: int, step: int = 1) -> int:
    return step * round(least * (most / least) ** rng.random() / step)


def linear_rows(rng: random.Random) -> Iterator[dict]:
    while True:
        m, k, n = log_uniform(rng, 8, 65536), log_uniform(rng, 128, 16384, 64), log_uniform(rng, 128, 16384, 64)
        if 2 * m * k * n <= MOST_FLOPS and max(m * k, m * n, k * n) <= MOST_ELEMENTS:
            yield {"m": m, "k": k, "n": n}


def convolution_rows(rng: random.Random) -> Iterator[dict]:
    while True:
        batch, side, ins = log_uniform(rng, 8, 256, 8), log_uniform(rng, 7, 112), log_uniform(rng, 32, 2048, 16)
        outs, kernel = log_uniform(rng, max(ins // 4, 32), ins * 4, 16), rng.choice([1, 3])
        stride, pixels = rng.choice([1, 1, 2]), batch * side**2
        if 2 * pixels * ins * outs * (kernel / stride) ** 2 <= MOST_FLOPS and pixels * max(ins, outs) <= MOST_ELEMENTS:
            shapes = {"input_shape": [batch, ins, side, side], "weight_shape": [outs, ins, kernel, kernel]}
            yield shapes | {"stride": stride, "padding": kernel // 2, "memory_format": "channels_last"}


def write_manifest(path: Path, seed: int, shapes: int) -> Path:
    def sample(rows: Iterator[dict]) -> dict:
        return {"workloads": [next(rows) | {"dtypes": ["bfloat16"], "direction": "both"} for _ in range(shapes)]}

    path.parent.mkdir(parents=True, exist_ok=True)
    makers = {"linear": linear_rows, "conv2d": convolution_rows}
    path.write_text(json.dumps({op: sample(rows(random.Random(seed))) for op, rows in makers.items()}))
    return path


def summary(shares: Sequence[float]) -> dict:
    return {
        "workloads": len(shares),
        "mean": round(statistics.geometric_mean(shares), 3),
        "worst": round(min(shares), 3),
    }


def measure(manifest: Path, cache_dir: Path, trials: int) -> bool:
    results, shares = autotune.tune(manifest, cache_dir=cache_dir, trials=trials), {}
    if failed := [f"{each.op} {each.id}" for each in results if not (each.time_us and each.default_us)]:
        sys.exit(f"the winner or the default has no time in {', '.join(failed)}")
    for each in results:
        print(f"{each.op:23}{each.id:50}{each.time_us:9.2f} µs; the default has {each.time_us / each.default_us:.3f}")
        shares.setdefault(each.op, []).append(each.time_us / each.default_us)
    shares["all"] = [share for own in shares.values() for share in own]
    print(json.dumps({op: summary(own) for op, own in shares.items()}))
    return statistics.geometric_mean(shares["all"]) >= LEAST_SHARE


def read_timings(manifest: Path, cache_dir: Path) -> list[Timings]:
    device, found = typical_card("sm_90a"), []
    for entry in load(manifest, device).entries:
        trials = by_config(TrialLog(cache_dir, device.name, entry.op.name, entry.workload.key).read()).values()
        timings = [
            (Tiling.of(PRODUCTS[trial.config["strategy"]](entry.workload), device, trial.config), trial.time_us)
            for trial in trials
            if trial.time_us and trial.config["strategy"] in PRODUCTS
        ]
        found.append(timings if len(timings) > 1 else [])
    return found


def errors(timings: Timings) -> np.ndarray:
    """Only the order of a workload's configs matters, so a factor that they share is no error."""
    limit = CONTENDING * min(time for _, time in timings)
    logs = np.array([math.log((defaults.cycles(each) + OVERHEAD) / time) for each, time in timings if time <= limit])
    return logs - logs.mean()


def share_of_best(timings: Timings) -> float:
    """Of the configs that were timed, the speed of the model's choice over the fastest's."""
    return min(time for _, time in timings) / min(timings, key=lambda each: defaults.cycles(each[0]))[1]


def fit(timings: Sequence[Timings]) -> None:
    # A shape's three directions are neighbours, and stay on one side.
    fitted, unseen = ([each for at, each in enumerate(timings) if each and at // 3 % 2 == side] for side in (0, 1))
    if not (fitted and unseen):
        sys.exit("the cache has too few trials from an H100 on this sample; run with the same flags and no --fit first")
    old = {name: each for name, each in vars(defaults).items() if name.isupper() and type(each) in (int, float)}
    # Those with no underscore are imported.
    old = {name: each for name, each in old.items() if name.startswith("_") and name not in UNFITTED}

    def scaled(logs: np.ndarray) -> dict[str, float]:
        return {name: value * math.exp(log) for (name, value), log in zip(old.items(), logs, strict=True)}

    def residuals(logs: np.ndarray) -> np.ndarray:
        with mock.patch.multiple(defaults, **scaled(logs)):
            return np.concatenate([*map(errors, fitted), CAUTION * logs])

    new = scaled(least_squares(residuals, np.zeros(len(old)), loss="soft_l1", f_scale=0.05).x)
    print(*(f"{name:18}{value:8g} -> {new[name]:.4g}" for name, value in old.items()), sep="\n")
    for name, constants in (("old", old), ("new", new)):
        with mock.patch.multiple(defaults, **constants):
            print(name, "on the other half:", json.dumps(summary([share_of_best(each) for each in unseen])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=12, help="of each kind; by default 12, which makes 72 workloads")
    parser.add_argument("--trials", type=int, default=24, help="for each workload; by default 24")
    parser.add_argument("--cache-dir", type=Path, default=Path("build/defaults"), help="by default %(default)s")
    parser.add_argument("--fit", action="store_true")
    flags = parser.parse_args()
    os.environ["AUTOTUNE_SHIPPED_WINNERS"] = "0"
    sample = write_manifest(flags.cache_dir / f"sample-{flags.seed}.json", flags.seed, flags.shapes)
    if flags.fit:
        fit(read_timings(sample, flags.cache_dir))
    else:
        sys.exit(0 if measure(sample, flags.cache_dir, flags.trials) else 1)
