"""No program is built or timed twice, and the timeline shows what was."""

import json
import shutil
from collections import Counter

import pytest
from helpers import entries, logged_trials, tune, winner_files, write_manifest

from autotune import ArgumentError
from autotune.commands.options import ShowOptions
from autotune.commands.show import show
from autotune.core.device import choose
from autotune.manifest.options import TuningOptions
from autotune.tuning.finals import finalists
from autotune.tuning.history import History
from autotune.tuning.study import Study
from autotune.tuning.target import Target

SOURCE = """
import tilelang.language as T
import torch

import autotune


def kernel(block, unused):
    extra = EXTRA

    @T.prim_func
    def main(x: T.Tensor((64,), "float32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            for tile, i in T.grid(64 // block, block + extra):
                if i < block:
                    out[tile * block + i] = x[tile * block + i] * (3 if block == 16 else 2)

    return main


@autotune.op(autotune.Template(kernel, space={"block": [4, 8, 16], "unused": [0, 1, 2]}))
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x
"""


def manifest(folder, extra="0"):
    source = folder / f"doubled_{len(extra)}.py"
    source.write_text(SOURCE.replace("EXTRA", extra))
    return write_manifest(folder, "doubled", {"x_shape": [64]}, imports=[source])


def run(folder, extra="0"):
    (result,) = tune(manifest(folder, extra), cache_dir=folder / "cache", timeline=folder / "trace.json", jobs=3)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return result, [each for each in events if each["ph"] == "X"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    return folder, *run(folder)


@pytest.fixture
def folder(first, tmp_path):
    shutil.copytree(first[0] / "cache", tmp_path / "cache")
    return tmp_path


def test_configs_of_one_program_are_one_trial(first):
    folder, result, spans = first
    done = Counter(each["name"] for each in spans)
    assert (done["lower"], done["check"], done["time"]) == (3, 3, 2)
    assert (result.trials_run, result.failures) == (3, {"wrong": 1})
    trials = logged_trials(folder / "cache")
    assert (len(trials), sum(each.get("is_twin", False) for each in trials)) == (9, 6)
    assert len({(each["config"]["block"], each["status"], each["time_us"]) for each in trials}) == 3
    stored = json.loads(winner_files(folder / "cache")[0].read_text())["finalists"]
    assert sorted(each["config"]["block"] for each in stored) == [4, 8]
    assert [each.trials for each in show(ShowOptions(cache_dir=folder / "cache"), None)] == [3]


@pytest.mark.parametrize("order", [1, -1])
def test_a_program_is_one_finalist_whichever_of_its_configs_came_first(folder, order):
    study = Study(Target(entries(manifest(folder))[0], choose("cpu"), folder / "cache", TuningOptions()))
    study.trials = dict([*study.trials.items()][::order])
    assert sorted(config["block"] for config in finalists(study)) == [4, 8]


def test_the_timeline_has_every_kind_of_process_and_no_row_does_two_things_at_once(first):
    spans = first[2]
    assert {each["cat"] for each in spans} == {"tuner", "server", "tracer", "builder", "runner"}
    assert not any(each["args"].get("unfinished") for each in spans)
    for a, b in ((a, b) for a in spans for b in spans if a["tid"] == b["tid"]):
        assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
    built = min(each["ts"] + each["dur"] for each in spans if each["name"] == "compile")
    assert built < min(each["ts"] for each in spans if each["name"] == "time")


def test_a_timeline_never_replaces_another_kind_of_file(tmp_path):
    path = manifest(tmp_path)
    before = path.read_text()
    with pytest.raises(ArgumentError, match="exists and is not a timeline"):
        tune(path, timeline=path)
    assert path.read_text() == before
    with pytest.raises(ArgumentError, match="cannot write the timeline"):
        tune(path, timeline=tmp_path / "absent" / "trace.json")


def test_after_an_edit_only_the_changed_program_is_built_and_timed(folder):
    result, spans = run(folder, "int(block == 8)")
    assert [each["args"]["config"]["block"] for each in spans if each["name"] == "time"] == [8]
    assert (sum(each["name"] == "lower" for each in spans), result.trials_run) == (1, 1)


def test_after_an_edit_to_every_program_the_old_ranking_is_a_hint_and_few_are_traced_to_learn_so(folder):
    target = Target(entries(manifest(folder, "0 + 1"))[0], choose("cpu"), folder / "cache", TuningOptions())
    history = History(target)
    assert not history.trials
    assert len(history.hints[0].observations) == 9
    assert len(target.binaries.programs._known) < 9


def test_an_unchanged_program_that_the_sample_missed_is_not_timed_again(folder, monkeypatch):
    monkeypatch.setattr("autotune.tuning.history._current", lambda *arguments, **named: [])
    winner_files(folder / "cache")[0].unlink()
    result, spans = run(folder)
    assert result.status == "tuned"
    assert not [each for each in spans if each["name"] in ("lower", "time")]


def test_a_default_that_the_manifest_rules_out_does_not_win_for_its_twin(folder):
    winner_files(folder / "cache")[0].unlink()
    imports, space = [manifest(folder).with_name("doubled_1.py")], {"block": [4], "unused": [1]}
    path = write_manifest(folder, "doubled", {"x_shape": [64]}, imports=imports, space=space)
    (result,) = tune(path, cache_dir=folder / "cache")
    assert result.config == {"block": 4, "unused": 1}


def test_a_lone_search_is_asked_again_while_its_first_round_is_built(folder):
    path = write_manifest(
        folder,
        "doubled",
        {"x_shape": [64]},
        imports=[manifest(folder).with_name("doubled_1.py")],
        space={"unused": [*range(9)]},
    )
    shutil.rmtree(folder / "cache" / "trials")
    winner_files(folder / "cache")[0].unlink()
    tune(path, cache_dir=folder / "cache", timeline=folder / "trace.json", jobs=12, trials=12)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["pending"] for each in events if each["name"] == "ask"][:2] == [0, 8]


def test_only_the_first_workload_gets_a_head_start_however_soon_it_ends(tmp_path):
    rows = [{"x_shape": [size]} for size in (256, 512, 1024)]
    path = write_manifest(tmp_path, "scaled_sine", *rows, imports=["toy_ops.py"])
    tune(path, cache_dir=tmp_path / "cache", timeline=tmp_path / "trace.json", jobs=3, trials=1)
    events = sorted(
        json.loads((tmp_path / "trace.json").read_text())["traceEvents"], key=lambda each: each.get("ts", 0)
    )
    names = [each["name"] for each in events if each["name"] in ("open study", "check", "store winner")]
    second = names.index("open study", 1)
    assert "check" in names[:second]
    assert names[second + 1] == "open study"


@pytest.mark.gpu
def test_a_trial_on_the_card_has_its_programs_features(tmp_path, cache):
    path = write_manifest(tmp_path, "scaled_sine", {"x_shape": [4000]}, imports=["toy_ops.py"])
    (result,) = tune(path, device="cuda")
    assert (result.trials_run, len(logged_trials(cache))) == (2, 4)  # `laps` changes nothing there
    for features in (trial["features"] for trial in logged_trials(cache)):
        assert (features["threads"], features["blocks"], features["spill_bytes"]) == (64, 1, 0)
        assert features["registers"] > 0
        assert 0 < features["waves"] < 1
