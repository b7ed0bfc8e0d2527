"""What becomes of winners and trials when the code around them changes, or the machine fails."""

import json
import shutil

import pytest
import torch
from helpers import entries, logged_trials, served_by, tune, winner_files
from torch.testing import assert_close

import autotune
from autotune.commands.cache.inventory import stored_winners
from autotune.commands.cache.prune import prune
from autotune.commands.cache.selection import Selection
from autotune.commands.options import PruneOptions
from autotune.definition import registry
from autotune.runtime.dispatch import forget_plans
from autotune.store.trials import code_of
from autotune.workers.prover import prover

OPS = """
import os, signal
import tilelang.language as T
import autotune
from small_kernels import mapped

FACTOR = 2.0

def kernel(x, block):
    if os.environ.get("STOPPED") == str(block):
        os.kill(os.getpid(), signal.SIGTERM)
    formula = lambda value: value * FACTOR
    return mapped(x, formula, block)

@autotune.op(autotune.Template(kernel, space={"block": [2, 4, 16]}))
def times(x):
    return x * FACTOR
"""
X = torch.arange(8.0)


def project(folder, *edits):
    """Its manifest. A block of 16 is wrong for the workload."""
    text = OPS
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    folder.mkdir(exist_ok=True)
    (folder / "ops.py").write_text(text)
    name = "sigmoid" if "def sigmoid" in text else "times"
    (folder / "manifest.yaml").write_text(f"imports: [ops.py]\n{name}: {{workloads: [{{x_shape: [8]}}]}}\n")
    return folder / "manifest.yaml"


def outcome(manifest, **options):
    (result,) = tune(manifest, **options)
    return result.status, result.trials_run


def called(manifest):
    (entry,) = entries(manifest)
    forget_plans()
    return served_by(lambda: entry.op.function(X))


def statuses(cache):
    return sorted(each.status for each in stored_winners(cache, Selection()))


@pytest.fixture(scope="module")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standing")
    assert outcome(project(folder / "project"), cache_dir=folder / "cache") == ("tuned", 3)
    return folder


@pytest.fixture
def home(tuned_once, cache):
    """The project's folder, with its winner in the cache."""
    shutil.copytree(tuned_once / "cache", cache)
    project(tuned_once / "project")
    return tuned_once / "project"


def test_renaming_moving_and_commenting_cost_no_search_and_no_check(home, tmp_path, monkeypatch):
    edits = [("kernel(x, block):", 'other(x, block: int):\n    """New."""'), ("(kernel,", "(other,"), ("formula", "f")]
    manifest = project(tmp_path / "moved", *edits, ("FACTOR", "GAIN"), ("def times(x):", "def times(x):  # scales"))
    monkeypatch.delattr(type(prover), "check")
    assert outcome(manifest) == ("cached", 0)
    assert called(manifest)[1] == {"exact": 1}


def test_an_edit_costs_only_the_trials_whose_programs_it_changes(home, cache):
    manifest = project(home, ("formula, block)", "formula, min(block, 8))"))
    assert outcome(manifest) == ("tuned", 1)
    assert (statuses(cache), outcome(manifest)) == (["current"], ("cached", 0))


def test_projects_with_an_op_of_one_name_keep_their_winners_through_tuning_and_pruning(home, cache, tmp_path):
    ours, theirs = home / "manifest.yaml", project(tmp_path / "other", ("2.0", "3.0"))
    assert outcome(theirs) == ("tuned", 3)
    prune(PruneOptions(cache_dir=cache, stale=True, unused=True))
    assert statuses(cache) == ["current", "unknown"]
    assert [outcome(each) for each in (ours, theirs)] == [("cached", 0)] * 2
    for manifest, factor in ((ours, 2), (theirs, 3)):
        y, served = called(manifest)
        assert (y.tolist(), served) == ((factor * X).tolist(), {"exact": 1})


def test_pruning_spares_an_op_that_is_named_like_a_built_in_one(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(registry, "_ops", {})
    assert outcome(project(tmp_path / "own", ("def times", "def sigmoid")), trials=1)[0] == "tuned"
    registry._ops.clear()
    kept = sorted(cache.glob("[wtb]*/**/*"))
    prune(PruneOptions(cache_dir=cache, stale=True, unused=True))
    assert (statuses(cache), sorted(cache.glob("[wtb]*/**/*"))) == (["unknown"], kept)


def test_pruning_spares_the_winner_of_a_template_that_fails_just_now(home, cache):
    entries(project(home, ("    formula = ", '    os.environ["ABSENT_SETTING"]\n    formula = ')))
    prune(PruneOptions(cache_dir=cache, stale=True))
    assert (statuses(cache), len(logged_trials(cache))) == (["stale"], 3)


def test_a_winner_that_a_manifest_added_to_a_list_of_configs_serves(tmp_path, cache):
    manifest = project(tmp_path, ('{"block": [2, 4, 16]}', '[{"block": 2}]'))
    manifest.write_text(manifest.read_text().replace("{workloads", "{space: {block: [8]}, workloads"))
    assert tune(manifest)[0].config == {"block": 8}
    assert called(manifest)[1] == {"exact": 1}


def test_a_value_that_was_changed_after_the_import_is_the_one_that_is_tuned(home, cache, monkeypatch):
    (entry,) = entries(home / "manifest.yaml")
    monkeypatch.setitem(entry.op.reference.__globals__, "FACTOR", 5.0)
    assert outcome(home / "manifest.yaml") == ("tuned", 3)
    y, served = called(home / "manifest.yaml")
    assert (y.tolist(), served) == ((5 * X).tolist(), {"exact": 1})


def test_pruning_takes_a_log_only_if_its_stale_winners_account_for_every_trial(home, cache, tmp_path):
    other = shutil.copytree(cache, tmp_path / "other")
    (log,) = cache.glob("trials/*/*/*.jsonl")
    namesakes = logged_trials(cache)[0] | {"code": code_of("0" * 24, None)}  # of an op that has no winner yet
    log.write_text(f"{log.read_text()}{json.dumps(namesakes)}\n")
    entries(project(home, ("2.0", "3.0")))
    for folder in (cache, other):
        prune(PruneOptions(cache_dir=folder, stale=True))
    assert [(winner_files(each), len(logged_trials(each))) for each in (cache, other)] == [([], 4), ([], 0)]


def test_pruning_spares_a_log_with_a_failure_of_todays_program(home, cache):
    entries(project(home, ("formula, block)", "formula, block if block == 16 else 2 * block)")))
    prune(PruneOptions(cache_dir=cache, stale=True))
    assert winner_files(cache) == []
    assert {each["config"]["block"]: each["status"] for each in logged_trials(cache)} == {2: "ok", 4: "ok", 16: "wrong"}


def test_a_config_that_the_log_holds_as_wrong_is_not_even_checked(home, cache, monkeypatch):
    winner_files(cache)[0].unlink()
    monkeypatch.delattr(type(prover), "check")
    manifest = project(home, ("space=", 'default={"block": 16}, space='))
    assert_close(called(manifest)[0], 2 * X)
    assert "failed its check when it was tuned" in autotune.explain(entries(manifest)[0].op.function, X).reason


def test_a_winner_whose_header_has_changed_is_checked_before_it_serves(tmp_path, cache):
    header, flags = tmp_path / "factor.h", f'compile_flags=["-I{tmp_path}"], space='
    including = ("formula, block)", """formula, block, '#include "factor.h"\\n')""")
    formula = ("value * FACTOR", 'value * T.call_extern("float32", "how_many")')
    manifest = project(tmp_path, including, formula, ("space=", flags), ("[2, 4, 16]", "[2]"))
    code = 'extern "C" inline float how_many() {{ return {}; }}'
    header.write_text(code.format("2"))
    assert outcome(manifest) == ("tuned", 1)
    header.write_text(code.format("3"))
    with pytest.raises(autotune.UnsupportedError, match="out differs"):
        called(manifest)
    assert outcome(manifest)[0] == "failed"
    header.write_text(code.format("(1 + 1)"))
    assert outcome(manifest) == ("tuned", 1)


@pytest.mark.parametrize("value", [None, "4", 0, [4]])
def test_a_winner_with_a_spoiled_knob_is_a_miss(value, home, cache):
    (path,) = winner_files(cache)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"config": {"block": value}}))
    with pytest.warns(autotune.AutotuneWarning, match="block"):
        y, served = called(home / "manifest.yaml")
    assert (y.tolist(), served) == ((2 * X).tolist(), {"default": 1})


def test_a_signal_from_outside_condemns_no_config(tmp_path, cache, monkeypatch):
    manifest = project(tmp_path)
    monkeypatch.setenv("STOPPED", "4")
    (result,) = tune(manifest)
    assert (result.status, result.failures) == ("tuned", {"machine": 1, "wrong": 1})
    monkeypatch.delenv("STOPPED")
    assert outcome(manifest) == ("tuned", 1)
    assert sorted(each["status"] for each in logged_trials(cache)) == ["ok", "ok", "wrong"]


def test_a_broken_compiler_costs_no_winner_and_no_trial(home, cache, monkeypatch):
    shutil.rmtree(cache / "binaries")
    before = logged_trials(cache)
    monkeypatch.setenv("CXX", shutil.which("false"))
    (result,) = tune(home / "manifest.yaml")
    assert (result.status, "with machine" in result.reason) == ("failed", True)
    assert (statuses(cache), logged_trials(cache)) == (["current"], before)
