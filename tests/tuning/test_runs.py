"""Whole runs on the CPU back end: what is searched, stored, resumed and checked again."""

import json
import shutil

import optuna
import pytest
import torch
from helpers import SUPPORT, cli, entries, logged_trials, served_by, tune, winner_files, write_manifest

import autotune
from autotune.timing.summary import Summary
from autotune.tuning.finals import regrets
from autotune.workers.events import Timed

ROW = {"x_shape": [4000], "label": "row"}  # a block of 128 is invalid here


def manifest(folder, *rows, source="toy_ops.py", **entry):
    return write_manifest(folder, "scaled_sine", *rows or [ROW], imports=[source], **entry)


def edited_ops(folder, *replacements):
    text = (SUPPORT / "toy_ops.py").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (folder / "edited.py").write_text(text)
    return folder / "edited.py"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-run")
    arguments = ("tune", manifest(folder), "--cache-dir", folder / "cache", "--device", "cpu")
    done = cli(*arguments, "--json", "--export-studies", folder / "studies.db")
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)["workloads"][0]


@pytest.fixture
def tuned(first_run, cache):
    shutil.copytree(first_run[0] / "cache", cache)
    return winner_files(cache)[0]


@pytest.mark.quick
def test_each_valid_config_is_built_and_tried_once_and_the_faster_wins(first_run):
    folder, result = first_run
    tried = [(trial["config"]["block"], trial["config"]["laps"]) for trial in logged_trials(folder / "cache")]
    assert sorted(tried) == [(8, 1), (8, 20), (32, 1), (32, 20)]
    assert len(list(folder.glob("cache/binaries/*.json"))) == 4
    assert (result["op"], result["id"], result["status"], result["trials_run"]) == (
        "scaled_sine",
        "row-float32",
        "tuned",
        4,
    )
    assert result["config"]["laps"] == 1


def test_the_winner_records_its_provenance(first_run):
    winner = json.loads(winner_files(first_run[0] / "cache")[0].read_text())
    assert (winner["format"], winner["config"], winner["versions"]["torch"]) == (
        1,
        first_run[1]["config"],
        torch.__version__,
    )
    assert winner["interval_us"][0] <= winner["time_us"] <= winner["interval_us"][1]
    assert min(winner["torch_us"], winner["default_us"], winner["device"]["units"]) > 0
    assert {"block": 8, "laps": 20} in [finalist["config"] for finalist in winner["finalists"]]


def test_the_study_opens_in_optuna(first_run):
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{first_run[0] / 'studies.db'}")
    assert len(study.trials) == 4


@pytest.mark.quick
def test_a_second_run_does_no_trials_and_equal_workloads_count_once(tuned, tmp_path, cache):
    results = tune(manifest(tmp_path, ROW, ROW | {"factor": 7.0}))
    assert [(each.id, each.status, each.trials_run) for each in results] == [
        ("row-float32", "cached", 0),
        ("row-float32-2", "cached", 0),
    ]
    assert len(logged_trials(cache)) == 4


def test_trials_add_up_over_runs_and_the_default_comes_first(tmp_path, cache):
    path = manifest(tmp_path)
    assert tune(path, trials=1)[0].config == {"block": 8, "laps": 20}
    assert [tune(path, trials=count)[0].trials_run for count in (3, 3, 2)] == [2, 0, 0]


@pytest.mark.parametrize(("narrowed", "laps"), [({}, 1), ({"space": {"laps": [20]}}, 20)])
def test_a_default_outside_the_space_wins_unless_the_manifest_rules_it_out(narrowed, laps, tmp_path, cache):
    space = ('"block": [8, 32, 128], "laps": [1, 20]', '"block": [8], "laps": [20]')
    source = edited_ops(tmp_path, space, ('"block": 8, "laps": 20', '"block": 8, "laps": 1'))
    path = manifest(tmp_path, source=source, **narrowed)
    assert [(each.status, each.config["laps"]) for _ in range(2) for each in tune(path)] == [
        ("tuned", laps),
        ("cached", laps),
    ]


def test_a_torn_log_and_a_widened_space_resume(tuned, tmp_path, cache):
    (log,) = cache.glob("trials/*/*/*.jsonl")
    log.write_bytes(log.read_bytes()[:-30])
    with pytest.warns(autotune.AutotuneWarning, match="torn"):
        (result,) = tune(manifest(tmp_path, space={"block": [8, 16, 32]}))
    assert (result.status, result.trials_run) == ("tuned", 3)  # the torn one, and the two new ones
    assert len(logged_trials(cache)) == 6


def test_tuning_again_never_stores_a_worse_winner(tuned, tmp_path):
    before = json.loads(tuned.read_text())["config"]
    (result,) = tune(manifest(tmp_path, space={"laps": [20, 30]}), force=True)
    assert (result.trials_run, result.config) == (4, before)


def test_one_lucky_sample_cannot_win(tuned, tmp_path, cache):
    (log,) = cache.glob("trials/*/*/*.jsonl")
    lucky = next(trial for trial in logged_trials(cache) if trial["config"] == {"block": 32, "laps": 20})
    log.write_text(log.read_text() + json.dumps(lucky | {"time_us": 0.001}) + "\n")
    tuned.unlink()
    (result,) = tune(manifest(tmp_path))
    assert (result.trials_run, result.config["laps"]) == (0, 1)


def test_after_an_edit_the_winner_is_a_hint_and_its_binary_is_not_run(tuned, tmp_path):
    path = manifest(tmp_path, source=edited_ops(tmp_path, ("T.sin(", "T.cos("), ("x.sin()", "x.cos()")))
    x = torch.randn(4000)
    y, served = served_by(lambda: entries(path)[0].op.function(x))
    assert served == {"nearest": 1}
    torch.testing.assert_close(y, 2 * x.cos())
    assert tune(path)[0].trials_run == 4
    assert served_by(lambda: entries(path)[0].op.function(x))[1] == {"exact": 1}


def test_a_comment_changes_nothing(tuned, tmp_path):
    source = edited_ops(tmp_path, ("    size = x.numel", "    # The length.\n    size = (x.numel)"))
    assert tune(manifest(tmp_path, source=source))[0].status == "cached"


def test_tightening_a_tolerance_checks_the_winner_again(tmp_path, cache):
    sloppy = ("* factor\n\n    return main", "* factor + (0.01 if laps == 1 else 0.0)\n\n    return main")
    outcomes = []
    for tolerance in (0.1, 0.001):
        source = edited_ops(tmp_path, sloppy, ('scalars=["factor"],', f'scalars=["factor"], tolerance={tolerance},'))
        (result,) = tune(manifest(tmp_path, source=source))
        outcomes.append((result.trials_run, result.config["laps"]))
    assert outcomes == [(4, 1), (0, 20)]


def test_a_winner_whose_binary_is_gone_is_built_again_with_no_search(tuned, tmp_path, cache):
    shutil.rmtree(cache / "binaries")
    (result,) = tune(manifest(tmp_path))
    assert (result.status, result.trials_run) == ("tuned", 0)
    assert list(cache.glob("binaries/*.so"))


@pytest.mark.quick
def test_bench_times_the_winner_beside_torch(tuned, tmp_path, cache):
    path = manifest(tmp_path, ROW, {"x_shape": [4096]}, ROW | {"dtypes": ["float64"]})
    done = cli("bench", path, "--cache-dir", cache, "--device", "cpu", "--baseline", "eager", "--json")
    assert done.returncode == 0, done.stderr
    exact, nearest, uncovered = json.loads(done.stdout)["workloads"]
    assert (exact["status"], exact["source"], nearest["source"], uncovered["status"]) == (
        "measured",
        "exact",
        "nearest",
        "skipped",
    )
    assert exact["speedup"] == pytest.approx(exact["torch_us"] / exact["time_us"], abs=1e-3)


def test_a_missing_compiler_says_what_to_install(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    (result,) = tune(manifest(tmp_path))
    assert result.status == "failed"
    assert "apt install g++" in result.reason


def test_a_finalist_is_judged_by_the_worse_of_its_two_times():
    in_a_run, alone = ([Summary(time, (time, time), 0) for time in each] for each in ([8, 8.25, 9], [12, 11.25, 11]))
    assert regrets(Timed(in_a_run, alone, {})) == [1, 0.25, 1]
