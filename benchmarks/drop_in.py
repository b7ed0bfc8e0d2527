"""Runs unedited scripts with TileLang's tuner and under `autotune run`, and compares their times and their winners.

Each script is one argument, with its own arguments inside the quotes: "examples/gemm/example.py --use_autotune".
"@FILE" gives one for each line of a file.
Each tuner gets a new process and an empty cache. A second run of ours then must search nothing, and times both winners
in turns with one timer. TileLang's tuner takes most of the time, so with `--keep` a later call uses its result again.
"""

import argparse
import hashlib
import json
import os
import runpy
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LARGE = 64  # configs


def watch_tilelang(searches: list[dict]) -> None:
    from tilelang.autotuner import AutoTuner

    run = AutoTuner.run

    def timed(tuner, *args, **kwargs):
        start, result = time.perf_counter(), run(tuner, *args, **kwargs)
        if result.config is not None:  # else its caller gave the knobs
            configs = list(tuner.configs)
            found = {"configs": len(configs), "winner": configs.index(result.config)}
            searches.append({"seconds": time.perf_counter() - start, **found})
        return result

    AutoTuner.run = timed


def watch_ours(searches: list[dict], rivals: list[dict] | None) -> None:
    from autotune.dropin import decorator, serving, tuner

    def timed(call, inputs, *args, **kwargs):
        start, kernel = time.perf_counter(), serving.kernel_for(call, inputs, *args, **kwargs)
        search = {"seconds": time.perf_counter() - start, "kernel": call.name, "searched": kernel.searched}
        search |= {"trials": kernel.winner.search["trials"], "config": kernel.winner.config}
        if rivals is not None and len(searches) < len(rivals):
            theirs = call.configs[rivals[len(searches)]["winner"]]
            ours_us, theirs_us = retime(call, inputs, [kernel.winner.config, theirs])
            search |= {"ours_us": ours_us, "tilelang_us": theirs_us, "tilelang_config": theirs}
        searches.append(search)
        return kernel

    decorator.kernel_for = tuner.kernel_for = timed


def retime(call, inputs, configs: list[dict]) -> list[float]:
    from autotune.backends.request import Request
    from autotune.runtime import kernels, settings
    from autotune.runtime.launch import make_launch
    from autotune.store.binaries import Binaries
    from autotune.timing.sampling import interleave
    from autotune.timing.summary import Summary
    from autotune.timing.timer import Stopwatch

    first, samplers, stopwatches = call.open(inputs), {}, {}
    for place, config in enumerate(configs):
        request = Request.of(first.op, first.workload, config, call.device)
        kernel = kernels.obtain(request, Binaries(settings.current().cache_dir))
        problem = call.problem(kernel.descriptor["params"], inputs, config)
        size = sum(spec.nbytes for spec in problem.shapes.specs.values())
        if (key := problem.workload.key) not in stopwatches:  # where tensors lie, and their values, move a time
            values = call.values_of(problem)
            stopwatches[key] = Stopwatch(problem.workload, values, call.signature.written, size, call.device)
        launch = make_launch(Request.of(problem.op, problem.workload, config, call.device), kernel)
        samplers[place] = stopwatches[key].sampler(launch)
    rounds = [interleave(samplers, lambda key: None) for _ in range(3)]
    return [Summary.of([sample for each in rounds for sample in each[place]]).time_us for place in samplers]


def run_script(kind: str, folder: Path, words: list[str]) -> None:
    """In the script's own process."""
    searches: list[dict] = []
    rivals = json.loads((folder / "tilelang.json").read_text()) if kind == "again" else None
    watch_tilelang(searches) if kind == "tilelang" else watch_ours(searches, rivals)
    sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    finally:
        (folder / f"{kind}.json").write_text(json.dumps(searches))


def measure(kind: str, folder: Path, words: list[str]) -> dict:
    command = [sys.executable, str(Path(__file__).absolute()), "--inside", kind, str(folder), shlex.join(words)]
    if kind != "tilelang":
        command = [sys.executable, "-m", "autotune", "run", "--cache-dir", str(folder / "ours"), "--", *command]
    environment = os.environ | {"TILELANG_CACHE_DIR": str(folder / ("theirs" if kind == "tilelang" else "jit"))}
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, check=False)
    seconds, path = time.perf_counter() - start, folder / f"{kind}.json"
    (folder / f"{kind}.log").write_text(done.stdout + done.stderr)
    print(f"{Path(words[0]).name}, {kind}: {seconds:.1f} s", file=sys.stderr)
    if done.returncode:
        print(f"{shlex.join(words)} failed in the run `{kind}`:\n{done.stderr[-2000:]}", file=sys.stderr)
    if not path.exists():  # it crashed
        path.write_text("[]")
    return {"passed": done.returncode == 0, "script_s": seconds, "searches": json.loads(path.read_text())}


def run_all(script: str, with_tilelang: bool, root: Path) -> dict[str, dict]:
    path, *arguments = shlex.split(script)
    words = [str(Path(path).absolute()), *arguments]
    name = hashlib.sha256(Path(path).read_bytes() + shlex.join(arguments).encode()).hexdigest()[:8]
    folder, kept = root / f"{Path(path).stem}-{name}", root / f"{Path(path).stem}-{name}.json"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    runs = {"tilelang": json.loads(kept.read_text())} if kept.exists() else {}
    if with_tilelang and not runs:
        runs["tilelang"] = measure("tilelang", folder, words)
        if runs["tilelang"]["passed"]:
            kept.write_text(json.dumps(runs["tilelang"]))
    (folder / "tilelang.json").write_text(json.dumps(runs["tilelang"]["searches"] if runs else []))
    runs["ours"] = measure("ours", folder, words)
    failed = {"passed": False, "script_s": 0.0, "searches": []}
    return runs | {"again": measure("again", folder, words) if runs["ours"]["passed"] else failed}


def compare(script: str, runs: dict[str, dict]) -> dict:
    theirs, again = runs.get("tilelang", {"searches": []})["searches"], runs["again"]["searches"]
    row = {"script": script, "configs": max((each["configs"] for each in theirs), default=None)}
    for kind, run in runs.items():
        tuner_s = sum(each["seconds"] for each in run["searches"])
        row[kind] = {"passed": run["passed"], "script_s": round(run["script_s"], 1), "tuner_s": round(tuner_s, 1)}
    row["searched_again"] = any(each["searched"] for each in again)
    row["winner_time_ratios"] = [round(each["ours_us"] / each["tilelang_us"], 3) for each in again if "ours_us" in each]
    return row | {"winners": again}


def summarise(rows: list[dict]) -> dict:
    both = [row for row in rows if row["configs"] and row["tilelang"]["passed"] and row["ours"]["passed"]]
    summary = {"scripts": len(rows), "passed": sum(row["ours"]["passed"] and row["again"]["passed"] for row in rows)}
    summary["searched_again"] = sum(row["searched_again"] for row in rows)
    if large := [row for row in both if row["configs"] >= LARGE]:
        for time_of in ("tuner_s", "script_s"):
            gains = (row["tilelang"][time_of] / row["ours"][time_of] for row in large)
            summary[f"times_less_{time_of}"] = round(statistics.geometric_mean(gains), 2)
        summary["worst_winner"] = max((each for row in large for each in row["winner_time_ratios"]), default=None)
    if smallest := min(both, key=lambda row: row["configs"], default=None):
        summary["more_s_on_smallest"] = round(smallest["ours"]["script_s"] - smallest["tilelang"]["script_s"], 1)
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("scripts", nargs="+")
    parser.add_argument("--only-ours", action="store_true", help="Leave out TileLang's tuner, which takes minutes.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="For the logs, the caches and TileLang's results.")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        run_script(options.inside[0], Path(options.inside[1]), shlex.split(options.scripts[0]))
    else:
        results = []
        with tempfile.TemporaryDirectory() as temporary:
            for each in options.scripts:
                runs = run_all(each, not options.only_ours, Path(options.keep or temporary).absolute())
                results.append(compare(each, runs))
                print(json.dumps(results[-1]), flush=True)
        print(json.dumps(summarise(results)))
