"""Wall time of TileLang's AutoTuner and of ours, on one template with 100 configs. Needs a GPU.

Each tuner runs as a new process with an empty cache, so start-up counts. TileLang's runs on its default settings,
for the first `--tilelang-workloads` of the ten; its time for all ten is scaled from those.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
SHAPES = [
    (4096, 4096), (1024, 8192), (16384, 2048), (2048, 4096), (8192, 4096),
    (512, 16384), (4096, 8192), (8192, 1024), (2048, 5120), (256, 4096),
]  # fmt: skip


def run_tilelang(count: int, progress: int) -> None:
    """Prints each workload's winner, and the clock when it was found. `progress` is a descriptor to report to."""
    import rms_norm
    from tilelang.autotuner import AutoTuner

    found, start = [], time.time()
    for height, width in SHAPES[:count]:
        tuner = AutoTuner.from_kernel(_with_sizes(height, width), rms_norm.CONFIGS)
        result = tuner.set_compile_args(out_idx=[-1]).set_profile_args(ref_prog=rms_norm.reference).run()
        found.append({"config": result.config, "at": time.time()})
        os.write(progress, f"TileLang: {height}x{width} after {time.time() - start:.1f} s, {result.config}\n".encode())
    print("\n" + json.dumps(found))


def _with_sizes(height, width):
    def kernel(rows=None, columns=None, threads=None):
        import rms_norm  # here, since TileLang's tuner accepts only numbers and text in a closure

        return rms_norm.kernel(height, width, rows, columns, threads)

    return kernel


def timed(command: list, folder: Path, keep: tuple[int, ...] = ()) -> tuple[float, str]:
    environment = os.environ | {"TILELANG_CACHE_DIR": str(folder / "tilelang")}
    start = time.time()
    done = subprocess.run(
        [sys.executable, *command],
        capture_output=True,
        text=True,
        cwd=folder,
        env=environment,
        check=False,
        pass_fds=keep,
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
    return start, done.stdout


def run_ours(manifest: Path, cache: Path, *flags: str) -> tuple[float, list[dict]]:
    start, output = timed(["-m", "autotune", "tune", manifest, "--cache-dir", cache, "--json", *flags], manifest.parent)
    return time.time() - start, json.loads(output)["workloads"]


def main(count: int, folder: Path) -> None:
    manifest = folder / "manifest.json"
    rows = [{"x_shape": shape, "dtypes": ["float16"]} for shape in SHAPES]
    manifest.write_text(
        json.dumps({"imports": [str(HERE.absolute() / "rms_norm.py")], "rms_norm": {"workloads": rows}})
    )
    first = "x".join(map(str, SHAPES[0]))
    whole_s, (whole,) = run_ours(manifest, folder / "whole", "-k", first, "--trials", "100", "--no-early-stop")
    print(f"ours, whole space: {whole_s:.1f} s, {whole['trials_run']} trials, failures {whole['failures']}", flush=True)
    ten_s, ten = run_ours(manifest, folder / "ten")
    print(f"ours, ten workloads: {ten_s:.1f} s, trials {[each['trials_run'] for each in ten]}", flush=True)
    print("our winners:", [(each["config"], each["time_us"]) for each in (whole, *ten)], flush=True)
    if not count:
        return
    progress = os.dup(sys.stdout.fileno())
    command = [Path(__file__).absolute(), "--run-tilelang", str(count), str(progress)]
    start, output = timed(command, folder, (progress,))
    theirs = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith("[{")))
    one_s = theirs[0]["at"] - start
    # Start-up is paid once, so the scaling is from the workloads after the first where there are any.
    each_s = (theirs[-1]["at"] - theirs[0]["at"]) / (count - 1) if count > 1 else one_s
    scaled_s = one_s + each_s * (len(SHAPES) - 1)
    print(f"TileLang: {one_s:.1f} s for one, {scaled_s:.1f} s for ten (scaled from {count})", flush=True)

    from retiming import retime

    from autotune.core.device import choose
    from autotune.manifest.loading import load

    device, ratios = choose("cuda"), {"whole": [], "ten": []}
    for index, (entry, found) in enumerate(zip(load(manifest, device).entries, theirs, strict=False)):
        contenders = {"tilelang": (found["config"], folder / "ten"), "ten": (ten[index]["config"], folder / "ten")}
        contenders |= {} if index else {"whole": (whole["config"], folder / "whole")}
        times = retime(entry, device, contenders)
        print(entry.id, {name: (times[name], config) for name, (config, _) in contenders.items()})
        for name in times.keys() - {"tilelang"}:
            ratios[name].append(round(times[name] / times["tilelang"], 3))
    summary = {
        "whole_space": {
            "ours_s": whole_s,
            "tilelang_s": one_s,
            "faster": one_s / whole_s,
            "winner_time_ratio": ratios["whole"],
        },
        "ten": {
            "ours_s": ten_s,
            "tilelang_scaled_s": scaled_s,
            "faster": scaled_s / ten_s,
            "winner_time_ratio": ratios["ten"],
        },
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilelang-workloads", type=int, default=3, choices=range(len(SHAPES) + 1))
    parser.add_argument("--run-tilelang", type=int, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run_tilelang:
        run_tilelang(*arguments.run_tilelang)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(arguments.tilelang_workloads, Path(temporary))
