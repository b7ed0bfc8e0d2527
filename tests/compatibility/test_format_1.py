"""What users stored in format 1 opens whole. The files under format_1/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import entries, logged_trials, served_by, winner_files

import autotune
from autotune.cli import app
from autotune.commands.cache.inventory import stored_winners
from autotune.commands.cache.prune import prune
from autotune.commands.cache.selection import Selection
from autotune.commands.options import PruneOptions
from autotune.core import device as devices
from autotune.manifest.options import TuningOptions
from autotune.store import trials
from autotune.store import validity as standing
from autotune.tuning.storage import SharedStorage
from autotune.tuning.study import Study
from autotune.tuning.target import Target

STORED = Path(__file__).with_name("format_1")
PROCESSOR = devices.Device("cpu", "Example CPU", 1, "x86_64-00000000")

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::autotune.AutotuneWarning")]


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """On the processor and the TileLang that wrote the files."""
    monkeypatch.setattr(devices, "_processor", lambda: PROCESSOR)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for module in (standing, trials):
        monkeypatch.setattr(module, "version_of", lambda name: "0.1.16")
    return entries(STORED / "manifest.yaml")


@pytest.fixture
def stocked(cache):
    return shutil.copytree(STORED / "cache", cache)


def test_the_manifest_gives_the_stored_workloads_under_the_same_ids(rows):
    assert [each.id for each in rows] == [
        "plain-float32",
        "2x4x4x4-float32-x_align-4-negated-channels-last",
        "4x8x16-float32-no-weight",
        "4x8x16-float32-no-weight-grad-input",
    ]
    assert {each.workload.key for each in rows} == {path.stem for path in winner_files(STORED / "cache")}


def test_every_winner_and_trial_is_read(rows, stocked):
    targets = [Target(entry, PROCESSOR, stocked, TuningOptions()) for entry in rows]
    found = [winner for each in targets for winner in each.winners.find(each.workload, PROCESSOR)]
    assert [each.time_us for each in found] == [1.7456, 6.6986, 4.7239, 3.9947]
    assert [len(each.task.log.read()) for each in targets] == [3, 3, 4, 4]


def test_an_unchanged_op_is_served_by_its_winner_and_not_searched_again(rows, stocked):
    choice = autotune.explain(rows[0].op.function, torch.randn(64))
    assert (choice.source, choice.config) == ("exact", {"block": 8})
    study = Study(Target(rows[0], PROCESSOR, stocked, TuningOptions(trials=8)))
    study.open()
    assert [trial.time_us for trial in study.trials.values()] == [1.8428, 1.7372]
    assert study.ask(8, []) == [{"block": 48}]  # the check that it failed has been replaced


def test_a_winner_serves_again_once_it_is_checked(rows, stocked):
    x = torch.randn(64)
    with autotune.configure(on_miss="error"):
        y, served = served_by(lambda: rows[0].op.function(x, 2.0))
    torch.testing.assert_close(y, x + 2)
    assert (served, len(list(stocked.glob("proofs/*/*")))) == ({"exact": 1}, 1)


def test_no_winner_is_stale_or_pruned(stocked):
    before = sorted(stocked.glob("[wt]*/**/*"))
    prune(PruneOptions(cache_dir=stocked, stale=True))
    assert [each.status for each in stored_winners(stocked, Selection())] == ["current"] * 4
    assert sorted(stocked.glob("[wt]*/**/*")) == before


def test_the_archive_is_imported(cache):
    app(["cache", "import", str(STORED / "exported.tar.gz"), "--cache-dir", str(cache)], standalone_mode=False)
    ours, theirs = (
        [json.loads(path.read_text())["config"] for path in winner_files(each)] for each in (cache, STORED / "cache")
    )
    assert (ours, len(logged_trials(cache))) == (theirs, 14)


def test_the_studies_give_back_their_trials(rows, cache, tmp_path):
    target = Target(rows[0], PROCESSOR, cache, TuningOptions())
    SharedStorage(shutil.copy(STORED / "studies.journal", tmp_path)).exchange(target, takes=True)
    assert [(each.config["block"], each.time_us) for each in target.task.log.read()] == [
        (8, 1.8428),
        (16, 1.7372),
        (48, None),
    ]
