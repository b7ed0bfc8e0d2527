"""The wall time and peak memory of a dry run on large manifests, and on ones over a limit.

Usage: python benchmarks/large_manifest.py [--workloads 10000] [--device cpu] [--command bench]
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HEAD = "batch_norm:\n  workloads:\n"
SWIGLU = Path(__file__).resolve().parents[1] / "examples" / "swiglu.py"


def manifests(count: int) -> Iterator[tuple[str, str]]:
    side = math.isqrt(count)
    sizes = list(range(2, side + 2))
    rows = [f"    - {{x_shape: [{n}, {c}, 8, 8], dtypes: [float16], training: true}}\n" for n in sizes for c in sizes]
    swept = HEAD + "    - {{x_shape: [N, C, 8, 8], training: true, direction: {}, sweep: {{N: {}, C: {}}}}}\n"
    yield "1 row", HEAD + rows[0]
    yield f"{side**2:,} rows", HEAD + "".join(rows)
    yield f"a sweep of {side**2:,}", swept.format("forward", sizes, sizes)
    yield f"a sweep of {side * (side // 2) * 2:,}, half backward", swept.format("both", sizes, sizes[: side // 2])
    own = f"imports: ['{SWIGLU}']\nswiglu:\n  workloads:\n    - {{gate_shape: [N, C], up_shape: [N, C], sweep: %s}}\n"
    yield "1 row of swiglu", own % "{N: 2, C: 2}"
    yield f"a sweep of {side**2:,} of swiglu", own % f"{{N: {sizes}, C: {sizes}}}"
    yield "over: file size", HEAD + rows[0] * 300_000
    yield "over: values", HEAD + rows[0] * 100_000
    yield "over: nesting", "a: " + "[" * 1_000_000
    yield "over: aliases", "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
    yield "over: a sweep", swept.format("forward", list(range(10_000)), list(range(10_000)))
    yield "over: many sweeps", HEAD + "    - {x_shape: [N, 8], sweep: {N: [2, 3, 4, 5, 6]}}\n" * 30_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--command", choices=["tune", "bench"], default="tune")
    arguments = parser.parse_args()
    print(f"{'manifest':34} {'exit':>4} {'wall s':>7} {'CPU s':>6} {'peak MB':>8}")
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for index, (name, text) in enumerate(manifests(arguments.workloads)):
            paths[name] = Path(folder, f"{index}.yaml")
            paths[name].write_text(text)
        for name, path in paths.items():
            flags = ["--dry-run", "--device", arguments.device, "--cache-dir", folder]
            started = time.perf_counter()
            command = [sys.executable, "-m", "autotune", arguments.command, str(path), *flags]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
            print(
                f"{name:34} {os.waitstatus_to_exitcode(status):4} {wall:7.2f} {cpu:6.2f} {usage.ru_maxrss / 1e3:8.0f}"
            )


if __name__ == "__main__":
    main()
