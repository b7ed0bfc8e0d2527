"""The benchmark's scheduling and verdicts, with jobs that need no models."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

# In place of jobs.py. Each notes when it was at work.
JOBS = """
import os, time

def run(job, setup, deadline, connection):
    def work(state):
        start = time.monotonic()
        time.sleep(0.05)
        with open(os.environ["LOG"], "a") as log:
            print(state, start, time.monotonic(), file=log)

    connection.send(("machine", {"card": os.environ.get("CARD", "H100"), "versions": {"torch": "2.11"}}))
    work("preparing")
    if job.name == "dies":
        os._exit(3)
    if job.name == "hangs":
        time.sleep(600)
    if job.part != "start":
        connection.send(("ready", 1.0))
        connection.recv()
        work("timing")
        ratio = 1.03 if job.name == "resnet18" else 0.8
        times = {"unpatched": 10.0, "patched": 10 * ratio}
        connection.send(("result", {"ratio": ratio, "quartiles": [ratio] * 2, "wall_ms": times, "served_by": {}}))
    connection.send(("done", None))
    connection.recv()
"""


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    program = shutil.copytree(ROOT / "benchmarks" / "whole_models", tmp_path / "program")
    (program / "jobs.py").write_text(JOBS)
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    common = ["--device=cuda", "--parts=eager", "--stages=untuned", "--seconds=0", "-o", tmp_path / "results.json"]
    return lambda *flags: subprocess.run([sys.executable, program, *common, *flags], capture_output=True, text=True)


def test_jobs_are_timed_alone_and_runs_add_up_to_verdicts_and_a_table(benchmark, tmp_path, monkeypatch):
    assert benchmark("--models", "resnet50", "resnet18").returncode == 0
    (page := tmp_path / "page.md").write_text("a\n<!-- models -->\nold\n<!-- /models -->\nb\n")
    done = benchmark("--models", "mobilenetv2_100", "convnext_tiny", "dies", "--page", page)
    assert done.returncode == 1
    for line in ["resnet50 +0.8 +<= 1.02 +met", "resnet18 +1.03 +<= 1.02 +MISSED", "CNNs +1.173 +>= 1.15 +met"]:
        assert re.search(line, done.stdout), done.stdout
    assert "FAILED eager dies on cuda: its process ended with the status 3" in done.stdout
    assert re.fullmatch(
        r"(?s)a\n.*\| resnet50 \| 10.0, 8.0: \*\*1.25\*\* \|.*H100; torch 2.11.*\nb\n", page.read_text()
    )

    spans = [(state, float(start), float(end)) for state, start, end in map(str.split, (tmp_path / "log").open())]
    timed = [span for span in spans if span[0] == "timing"]
    assert len(timed) == 4
    assert all(other[2] <= span[1] or span[2] <= other[1] for span in timed for other in spans if other is not span)

    monkeypatch.setenv("CARD", "A100")
    assert "was measured with card H100; name another --output" in benchmark("--models", "resnet50").stderr


def test_a_job_that_hangs_costs_only_its_own_result(benchmark, tmp_path):
    benchmark("--models", "hangs", "resnet50", "--time-limit=8")
    results = {each["name"]: each for each in json.loads((tmp_path / "results.json").read_text())["results"]}
    assert (results["hangs"]["failure"], results["resnet50"]["ratio"]) == (
        "the time limit came while it was preparing",
        0.8,
    )
