"""Wall times of the tuner. Needs a GPU. Each run is a new process with an empty cache, so start-up counts.

- whole, ten: one template with 100 configs, against TileLang's AutoTuner. That runs on its default settings, for the
  first `--tilelang-workloads` of the ten; its time for all ten is scaled from those.
- linear: one built-in `linear`, against an earlier release. Neither sees its shipped winners.
- edit: a plain GEMM, from cold and again after an edit that changes every program.

Each of our runs leaves a timeline, which https://ui.perfetto.dev opens, and prints where its time went.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
SHAPES = [
    (4096, 4096), (1024, 8192), (16384, 2048), (2048, 4096), (8192, 4096),
    (512, 16384), (4096, 8192), (8192, 1024), (2048, 5120), (256, 4096),
]  # fmt: skip
LINEAR = {"input_shape": [8192, 4096], "weight_shape": [4096, 4096], "dtypes": ["bfloat16"]}
LOADS = ("T.copy(a[row * block_m, step * block_k], left)", "T.copy(b[column * block_n, step * block_k], right)")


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


def timed(command: list, folder: Path, keep: tuple[int, ...] = (), **variables: str) -> tuple[float, str]:
    environment = os.environ | {"TILELANG_CACHE_DIR": str(folder / "tilelang"), "AUTOTUNE_SHIPPED_WINNERS": "0"}
    start = time.time()
    done = subprocess.run(
        [sys.executable, *command],
        capture_output=True,
        text=True,
        cwd=folder,
        env=environment | variables,
        check=False,
        pass_fds=keep,
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
    return start, done.stdout


def run_tuner(manifest: Path, cache: Path, *flags: str | Path, **variables: str) -> tuple[float, list[dict]]:
    command = ["-m", "autotune", "tune", manifest, "--cache-dir", cache, "--json", *flags]
    start, output = timed(command, manifest.parent, **variables)
    return time.time() - start, json.loads(output)["workloads"]


def run_ours(manifest: Path, cache: Path, timeline: Path, *flags: str) -> tuple[float, list[dict]]:
    seconds, results = run_tuner(manifest, cache, "--timeline", timeline, *flags)
    print(f"ours, {timeline.stem}: {seconds:.1f} s, trials {[each['trials_run'] for each in results]}")
    print(
        "  winners, their µs and PyTorch's:", [(each["config"], each["time_us"], each["torch_us"]) for each in results]
    )
    spans = [each for each in json.loads(timeline.read_text())["traceEvents"] if each["ph"] == "X"]
    for (role, name), count in Counter((each["cat"], each["name"]) for each in spans).items():
        own = [each for each in spans if (each["cat"], each["name"]) == (role, name)]
        first, last = min(each["ts"] for each in own) / 1e6, max(each["ts"] + each["dur"] for each in own) / 1e6
        busy = sum(each["dur"] for each in own) / 1e6
        print(f"  {role:8}{name:28}{count:5} times,{busy:7.1f} s in all, from {first:5.1f} to {last:5.1f}", flush=True)
    return seconds, results


def against_release(folder: Path, timelines: Path, release: Path | None) -> dict:
    manifest = folder / "linear.json"
    manifest.write_text(json.dumps({"linear": {"workloads": [LINEAR]}}))
    seconds, (ours,) = run_ours(manifest, folder / "linear", timelines / "linear.json")
    if release is None:
        return {"linear": {"ours_s": seconds, "time_us": ours["time_us"]}}
    path = os.pathsep.join(filter(None, [str(release), os.environ.get("PYTHONPATH")]))
    _, found = timed(["-c", "import autotune.ops as o; print(o.__file__)"], folder, PYTHONPATH=path)
    if not Path(found.strip()).is_relative_to(release):
        sys.exit(f"autotune is not installed in {release}")
    before_s, (before,) = run_tuner(manifest, folder / "release", PYTHONPATH=path)
    print(f"the release, linear: {before_s:.1f} s, {before['trials_run']} trials")
    print("  winner, its µs and PyTorch's:", (before["config"], before["time_us"], before["torch_us"]), flush=True)
    times = {"ours_s": seconds, "release_s": before_s, "faster": before_s / seconds}
    return {"linear": times | {"winner_time_ratio": ours["time_us"] / before["time_us"]}}


def after_an_edit(folder: Path, timelines: Path) -> dict:
    template, manifest, cache = folder / "gemm.py", folder / "gemm.json", folder / "gemm"
    template.write_text(text := (HERE / "spaces" / "templates" / "gemm.py").read_text())
    row = {"a_shape": [4096, 4096], "b_shape": [4096, 4096], "dtypes": ["float16"]}
    manifest.write_text(json.dumps({"imports": [str(template)], "plain_gemm": {"workloads": [row]}}))
    cold_s, (cold,) = run_ours(manifest, cache, timelines / "before_edit.json")
    (log,) = cache.glob("trials/*/*/*.jsonl")
    before = log.read_text()
    template.write_text(text.replace(LOADS[0], "FIRST").replace(LOADS[1], LOADS[0]).replace("FIRST", LOADS[1]) + "\n")
    again_s, (again,) = run_ours(manifest, cache, timelines / "after_edit.json")
    parts = (before, log.read_text().removeprefix(before))
    old, new = ({json.loads(line)["code"] for line in part.splitlines()} for part in parts)
    if not new or old & new:
        sys.exit("the edit has not changed every program")
    times = {"cold_s": cold_s, "again_s": again_s, "share": again_s / cold_s}
    return {"edit": times | {"winner_time_ratio": again["time_us"] / cold["time_us"]}}


def against_tilelang(folder: Path, timelines: Path, count: int) -> dict:
    manifest = folder / "manifest.json"
    rows = [{"x_shape": shape, "dtypes": ["float16"]} for shape in SHAPES]
    manifest.write_text(
        json.dumps({"imports": [str(HERE.absolute() / "rms_norm.py")], "rms_norm": {"workloads": rows}})
    )
    first = "x".join(map(str, SHAPES[0]))
    flags = ("-k", first, "--trials", "100", "--no-early-stop")
    whole_s, (whole,) = run_ours(manifest, folder / "whole", timelines / "whole.json", *flags)
    ten_s, ten = run_ours(manifest, folder / "ten", timelines / "ten.json")
    if not count:
        return {"whole_space": {"ours_s": whole_s}, "ten": {"ours_s": ten_s}}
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
    return {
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


def main(arguments: argparse.Namespace, folder: Path) -> None:
    timelines, release = arguments.timelines.absolute(), arguments.release and arguments.release.resolve()
    timelines.mkdir(parents=True, exist_ok=True)
    timed(["-c", "import autotune.commands.tune, autotune.ops, tilelang, torch._dynamo"], folder)  # reads the disk
    parts = {
        "linear": lambda: against_release(folder, timelines, release),
        "edit": lambda: after_an_edit(folder, timelines),
        "tilelang": lambda: against_tilelang(
            folder, timelines, arguments.tilelang_workloads
        ),  # last: it holds the card
    }
    summary = {}
    for name in (each for each in parts if each in arguments.only):
        summary |= parts[name]()
        print(json.dumps(summary), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tilelang-workloads", type=int, default=3, choices=range(len(SHAPES) + 1))
    parser.add_argument("--release", type=Path, help="a folder into which `pip install --no-deps --target` has put one")
    parser.add_argument("--timelines", type=Path, default=Path("build/timelines"), help="the folder for them")
    parser.add_argument("--only", nargs="+", choices=(names := ["linear", "edit", "tilelang"]), default=names)
    parser.add_argument("--run-tilelang", type=int, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run_tilelang:
        run_tilelang(*arguments.run_tilelang)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(arguments, Path(temporary))
