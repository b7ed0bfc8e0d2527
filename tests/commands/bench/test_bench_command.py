"""Real workers and kernels. One run serves most of these tests, since starting workers takes seconds."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from helpers import SUPPORT, entries
from kept_workers import kept_pool
from stored_winners import store_winner
from typer.testing import CliRunner

from autotune import AutotuneWarning
from autotune.cli import app
from autotune.commands.bench.document import Document
from autotune.commands.bench.files import as_json
from autotune.commands.bench.results import BenchResult
from autotune.core.device import choose
from autotune.testing import workload_tests

BAD_DEFAULT = """
import autotune, torch
from faulty_ops import accumulate_kernel

CRASHING = {"fault": "segfaults"}

@autotune.op(
    autotune.Template(accumulate_kernel, space=[CRASHING, {"fault": "none"}], default=CRASHING, scratch=["spare_room"]),
    mutates=["total"],
)
def bad_default(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x
    return 2 * x
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "bad_default.py").write_text(BAD_DEFAULT)
    pair = {"x_shape": [1000], "total_shape": [1000], "label": "pair"}
    content = {
        "imports": [str(SUPPORT / "toy_ops.py"), str(SUPPORT / "faulty_ops.py"), "bad_default.py"],
        "accumulate": {"workloads": [pair]},
        "bad_default": {"workloads": [pair]},
        "scaled_sine": {"workloads": [{"x_shape": [1024]}, {"x_shape": [8], "devices": ["cuda"]}]},
    }
    manifest, cache, device = folder / "manifest.yaml", folder / "cache", choose("cpu", 1)
    manifest.write_text(yaml.safe_dump(content))
    configs = [{"fault": "one_wrong_element"}, {"fault": "none"}, {"block": 32, "laps": 1}]
    for entry, config in zip(entries(manifest), configs, strict=False):
        store_winner(cache, entry, device, config)

    def bench(*flags):
        common = [manifest, "--cache-dir", cache, "--device", "cpu", "--threads", 1, "--baseline", "eager"]
        with mock.patch("autotune.cli.common.WorkerPool", kept_pool):
            return CliRunner().invoke(app, ["bench", *map(str, [*common, *flags])], catch_exceptions=False)

    old = BenchResult("scaled_sine", "1024-float32", "measured", time_us=0.001)
    (folder / "old.json").write_text(as_json(Document(device, {}, None, [old]), []))
    return SimpleNamespace(folder=folder, manifest=manifest, cache=cache, bench=bench, old=folder / "old.json")


@pytest.fixture(scope="module")
def run(project):
    with pytest.warns(AutotuneWarning, match="the default config of bad_default .* cannot be timed: .*SIGSEGV"):
        done = project.bench("--json", "-o", project.folder / "new" / "run.csv", "-o", project.folder / "run.md")
    return SimpleNamespace(status=done.exit_code, **json.loads(done.stdout))


def test_the_winner_is_timed_beside_its_peers(run):
    row = run.workloads[2]
    assert (row["status"], row["source"], row["config"]) == ("measured", "exact", {"block": 32, "laps": 1})
    assert row["default_us"] >= 10_000  # it sleeps that long
    assert row["speedup_eager"] == row["speedup"] == pytest.approx(row["torch_us"] / row["time_us"], rel=1e-4)
    assert row["sol_gbps"] == pytest.approx(8192 / row["time_us"] / 1e3, rel=1e-4)
    assert row["floor_share"] == pytest.approx(row["sol_gbps"] / run.ceilings["gbps"], rel=1e-4)
    assert run.workloads[3]["status"] == "skipped"


def test_a_wrong_kernel_is_not_timed(run):
    assert (run.status, run.workloads[0]["status"], run.workloads[0]["time_us"]) == (1, "failed", None)


def test_a_crashing_default_costs_only_its_column(run):
    assert (run.workloads[1]["status"], run.workloads[1]["default_us"]) == ("measured", None)


def test_files_name_the_device_and_versions(run, project):
    for name in ("new/run.csv", "run.md"):
        text = (project.folder / name).read_text()
        assert run.device["model"].split("(")[0].split("@")[0] in text
        assert run.versions["torch"] in text


def test_a_slowdown_exits_1_and_keeps_what_it_was_compared_with(run, project):
    before = project.old.read_text()
    with pytest.warns(AutotuneWarning, match="the earlier results are kept"):
        done = project.bench("--op", "scaled_sine", "--compare", project.old, "-o", project.old)
    assert done.exit_code == 1
    assert "slower: scaled_sine 1024-float32" in done.stdout
    assert done.stderr.count("1024-float32: measured") == 3
    assert project.old.read_text() == before
    assert json.loads((project.folder / "old.new.json").read_text())["comparison"][0]["verdict"] == "slower"


def test_a_dry_run_writes_nothing(project):
    done = project.bench("--dry-run", "--compare", project.old, "-o", project.folder / "dry.json")
    assert (done.exit_code, done.stdout.count("exact")) == (0, 3)
    assert not (project.folder / "dry.json").exists()


def test_the_pytest_helper_gives_a_test_per_workload(run, project):
    options = {"manifest": str(project.manifest), "cache_dir": str(project.cache), "device": "cpu", "threads": 1}
    (project.folder / "test_mine.py").write_text(
        "from autotune.testing import workload_tests\n"
        f"options = {options}\n"
        "test_kernels = workload_tests(ops=['accumulate', 'scaled_sine'], **options)\n"
        "test_speed = workload_tests(match='1024', min_speedup=1e9, **options)\n"
    )
    reports = {}

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.when == "call":
                reports[report.head_line] = report

    pytest.main([str(project.folder / "test_mine.py"), "-q", "-p", "no:cacheprovider"], [Listener()])
    assert {name: report.outcome for name, report in reports.items()} == {
        "test_kernels[accumulate-pair-float32]": "failed",
        "test_kernels[scaled_sine-1024-float32]": "passed",
        "test_kernels[scaled_sine-8-float32]": "skipped",
        "test_speed[scaled_sine-1024-float32]": "failed",
    }
    assert dict(reports["test_kernels[scaled_sine-1024-float32]"].user_properties)["source"] == "exact"
    assert "min_speedup is 1e+09" in reports["test_speed[scaled_sine-1024-float32]"].longreprtext


def test_a_bad_min_speedup_is_refused(project):
    with pytest.raises(ValueError, match="min_speedup must be a positive number"):
        workload_tests(project.manifest, min_speedup="2x")
