"""The winners in cache/, and what becomes of a shipped winner on a user's machine."""

import json
import runpy
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import A100, H100, ROOT, entries, logged_trials, request_for, served_by, tune, winner_files, write_manifest
from stored_winners import changed, store_winner

from autotune import ops
from autotune.commands.cache.inventory import inspect
from autotune.core.device import choose
from autotune.core.errors import ArgumentError
from autotune.runtime.selection import choices
from autotune.runtime.settings import Settings
from autotune.store import winners
from autotune.store.files import write_json
from autotune.store.programs import installed_sources
from autotune.store.validity import SOURCES
from autotune.tuning.priors import PriorTrials

SHIPPING = runpy.run_path(str(ROOT / "benchmarks" / "ship_winners.py"))


@pytest.fixture
def batch_norm(tmp_path):
    (entry,) = entries(write_manifest(tmp_path, "batch_norm", {"x_shape": [8, 64, 32, 32], "training": True}))
    return entry, entry.op.default_config(entry.workload, H100)


def test_every_shipped_winner_traces_to_its_program(batch_norm, tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_ENABLE_IR_SPAN", "0")  # noting line numbers is slow, and keys leave them out
    assert SHIPPING["changed_among"](ROOT / "cache") == []
    entry, config = batch_norm
    for flaw in ({"program": "an earlier one"}, {"finalists": []}):
        store_winner(tmp_path, entry, H100, config, **flaw)
        assert SHIPPING["changed_among"](tmp_path / "winners") == winner_files(tmp_path)


def test_renewing_the_record_of_sources_does_not_believe_that_record(batch_norm, tmp_path):
    store_winner(tmp_path, batch_norm[0], H100, batch_norm[1], program="an earlier one")
    (stale,) = winner_files(tmp_path)
    write_json(tmp_path / "winners" / SOURCES, {"sources": installed_sources()})
    assert inspect(stale).status == "current"
    assert SHIPPING["changed_among"](tmp_path / "winners") == [stale]


def test_the_installed_files_stand_in_for_the_shipped_programs():
    recorded = json.loads((ROOT / "cache" / SOURCES).read_text())["sources"]
    assert recorded == installed_sources(), "run `make generated`"


def test_the_readmes_manifest_has_shipped_winners():
    shipped = {path.stem for path in ROOT.glob("cache/nvidia-h100-*/*/*.json")}
    assert {entry.workload.key for entry in entries(ROOT / "manifest.yaml")} <= shipped


@pytest.mark.gpu
def test_a_first_call_runs_the_shipped_winner(cache, monkeypatch):
    if not (ROOT / "cache" / choose("cuda").name).is_dir():
        pytest.skip("no winners are shipped for this card")
    monkeypatch.setenv("AUTOTUNE_SHIPPED_WINNERS", "1")
    x = torch.randn(8, 64, 32, 32, device="cuda")
    y, served = served_by(lambda: ops.batch_norm(x, *torch.ones(4, 64, device="cuda"), training=True))
    torch.testing.assert_close(y, F.batch_norm(x, *torch.ones(4, 64, device="cuda"), training=True))
    assert (served, logged_trials(cache)) == ({"exact": 1}, [])


def test_the_environment_hides_the_shipped_winners(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_SHIPPED_WINNERS", "1")
    assert winners.shipped_folder() == ROOT / "cache"
    monkeypatch.setenv("AUTOTUNE_SHIPPED_WINNERS", "0")
    assert not winners.shipped_folder().is_dir()
    monkeypatch.setenv("AUTOTUNE_SHIPPED_WINNERS", "no")
    with pytest.raises(ArgumentError, match="AUTOTUNE_SHIPPED_WINNERS must be 0 or 1"):
        winners.shipped_folder()


def test_a_stale_winner_is_reported_and_starts_the_search_on_another_card(batch_norm, tmp_path, monkeypatch):
    entry, config = batch_norm
    store_winner(tmp_path, entry, H100, config, program="an earlier one")
    monkeypatch.setattr(winners, "shipped_folder", lambda: tmp_path / "winners")
    assert inspect(winner_files(tmp_path)[0], shipped=True).status == "stale"
    (prior,) = PriorTrials(tmp_path / "empty", A100).nearest(entry.workload)
    assert [each.config for each in prior.observations] == [config]


@pytest.mark.parametrize(("batch", "shipped_source"), [(2, "nearest"), (1, "default")])
def test_a_shipped_winner_serves_only_shapes_near_its_own(batch, shipped_source, batch_norm, tmp_path, monkeypatch):
    (other,) = entries(write_manifest(tmp_path, "batch_norm", {"x_shape": [batch, 64, 32, 32], "training": True}))
    store_winner(tmp_path, batch_norm[0], H100, other.op.default_config(other.workload, H100))

    def source(cache_dir):
        return next(choices(other.op, other.workload, H100, Settings(cache_dir, "nearest", False), "nearest")).source

    assert source(tmp_path) == "nearest"
    monkeypatch.setattr(winners, "shipped_folder", lambda: tmp_path / "winners")
    assert source(tmp_path / "empty") == shipped_source


@pytest.mark.parametrize(
    ("op", "row"),
    [
        ("linear", {"weight_shape": [512, 64]}),
        ("linear_activation", {"weight_shape": [512, 64], "activation": "gelu"}),
        ("conv2d", {"weight_shape": [128, 64, 1, 1], "memory_format": "channels_last"}),
    ],
)
def test_a_trusted_default_gives_way_only_to_a_winner_of_the_same_sizes(op, row, tmp_path):
    def entry(batch, dtype):
        shape = [batch, 64, 16, 16] if op == "conv2d" else [batch, 256, 64]
        return entries(write_manifest(tmp_path, op, row | {"input_shape": shape, "dtypes": [dtype]}))[0]

    def source(each):
        return next(choices(each.op, each.workload, H100, Settings(tmp_path, "nearest", False), "nearest")).source

    tuned, larger = entry(32, "bfloat16"), entry(40, "bfloat16")
    store_winner(tmp_path, tuned, H100, config := tuned.op.default_config(tuned.workload, H100))
    assert larger.op.accepts(config, larger.workload, H100)
    assert (source(entry(32, "float16")), source(larger)) == ("nearest", "default")


def test_a_winner_serves_without_running_the_cost_model_of_its_default(tmp_path, monkeypatch):
    row = {"input_shape": [32, 64, 16, 16], "weight_shape": [128, 64, 1, 1], "memory_format": "channels_last"}
    (entry,) = entries(write_manifest(tmp_path, "conv2d", row | {"dtypes": ["bfloat16"]}))
    store_winner(tmp_path, entry, H100, entry.op.default_config(entry.workload, H100))
    monkeypatch.setattr("autotune_kernels.pieces.hopper.defaults.best", lambda *_: pytest.fail("the model has run"))
    choice = next(choices(entry.op, entry.workload, H100, Settings(tmp_path, "nearest", False), "nearest"))
    assert choice.source == "exact"


def test_no_shipped_winner_is_much_slower_than_pytorch():
    stored = {path: json.loads(path.read_text()) for path in ROOT.glob("cache/*/*/*.json")}
    assert [path for path, each in stored.items() if each["torch_us"] < 0.8 * each["time_us"]] == []


def test_only_current_and_fast_winners_are_published(batch_norm, tmp_path):
    publish = SHIPPING["publish"]
    tuned, shipped = tmp_path / "winners" / H100.name, tmp_path / "shipped" / H100.name
    store_winner(tmp_path, batch_norm[0], H100, batch_norm[1], program="an earlier one")
    assert (publish(tuned, shipped), shipped.exists()) == (0, False)
    store_winner(tmp_path, batch_norm[0], H100, batch_norm[1], time_us=10.0, torch_us=7.9)
    assert (publish(tuned, shipped), shipped.exists()) == (0, False)
    store_winner(tmp_path, batch_norm[0], H100, batch_norm[1], time_us=10.0, torch_us=8.0)
    assert publish(tuned, shipped) == 1
    assert [inspect(path).status for path in shipped.glob("*/*")] == ["current"]


def faulty_manifest(folder, *faults):
    row = {"x_shape": [1000], "total_shape": [1000]}
    return write_manifest(folder, "accumulate", row, imports=["faulty_ops.py"], space={"fault": list(faults)})


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    manifest = faulty_manifest(folder, "none", "one_wrong_element")
    assert [each.trials_run for each in tune(manifest, cache_dir=folder)] == [2]
    return manifest


@pytest.fixture
def shipped(searched, tmp_path, monkeypatch):
    shutil.copytree(searched.parent / "winners", tmp_path / "shipped")
    monkeypatch.setattr(winners, "shipped_folder", lambda: tmp_path / "shipped")
    return next(tmp_path.glob("shipped/*/*/*.json"))


def test_tune_builds_and_checks_a_shipped_winner_and_searches_nothing(searched, shipped, cache):
    runs = [tune(searched)[0] for _ in range(2)]
    assert [(each.status, each.trials_run) for each in runs] == [("cached", 1), ("cached", 0)]
    assert (winner_files(cache), len(list(cache.glob("binaries/*.json")))) == ([], 1)


def test_a_shipped_winner_that_is_wrong_here_gives_way_to_a_search(searched, shipped, cache):
    shipped.write_text(shipped.read_text().replace('"fault": "none"', '"fault": "one_wrong_element"'))
    (entry,) = entries(searched)
    program = request_for(entry.op, entry.workload, {"fault": "one_wrong_element"}, choose("cpu")).program.key
    shipped.write_text(json.dumps(changed(json.loads(shipped.read_text()), program)))
    (result,) = tune(searched)
    assert (result.status, result.config) == ("tuned", {"fault": "none"})
    assert [trial["status"] for trial in logged_trials(cache)] == ["wrong", "ok"]


def test_a_rejected_shipped_winner_is_not_served(searched, shipped, cache):
    (entry,) = entries(searched)
    winner, device = inspect(shipped).winner, choose("cpu")
    store = winners.Winners(cache)
    assert list(store.find(entry.workload, device)) == [winner]
    store.reject(winner)
    assert (list(store.find(entry.workload, device)), shipped.exists()) == ([], True)
