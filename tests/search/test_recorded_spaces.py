import importlib
from types import SimpleNamespace

from helpers import ROOT

from autotune.core.space import config_key
from autotune.search import Prior
from autotune.store.trials import Trial, TrialLog


def test_a_recorded_space_keeps_a_knob_and_a_feature_of_one_name_apart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    recording, replaying = map(importlib.import_module, ("record_space", "search_quality"))
    fast, failed = configs = [{"threads": 128}, {"threads": 256}]
    log = TrialLog(tmp_path, "card", "op", "key")
    log.append(Trial(fast, "ok", 5.0, features={"threads": 256, "registers": 40}))
    log.append(Trial(failed, "build"))
    op = SimpleNamespace(name="op", default_configs=lambda *_: [fast], default_config=lambda *_: fast)
    entry = SimpleNamespace(op=op, workload=SimpleNamespace(key="key"))

    path = tmp_path / "space.csv.gz"
    assert recording.write(entry, configs, SimpleNamespace(name="card"), tmp_path, path)
    recorded = replaying.RecordedSpace(path)
    assert recorded.times_us == {config_key(fast): 5.0, config_key(failed): None}
    assert recorded.features[config_key(fast)] == {"threads": 256, "registers": 40}
    assert recorded.defaults == [fast]


def test_a_warm_search_leaves_a_winner_that_fills_the_last_wave_badly_at_its_own_size(monkeypatch):
    """All else that the other convolution says comes true, so the search is short. Its winner has 0.92 here."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    replaying, folder = importlib.import_module("search_quality"), ROOT / "benchmarks" / "spaces"
    source, target = (replaying.RecordedSpace(folder / f"convolution_{name}.csv.gz") for name in ("strided", "3x3"))
    prior = Prior(replaying.replay(source, budget=64), distance=3, has_ended=True)
    results = replaying.replay(target, priors=[prior], seed=1, budget=64)
    assert max(map(target.share, results)) > 0.97
    assert len(results) <= 32
