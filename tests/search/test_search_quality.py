import gzip
import json
import math
import runpy
import statistics
import sys

import numpy as np
import pytest
from helpers import ROOT, write_manifest

from autotune.core.space import Branch, Space
from autotune.search import PROGRAM_FEATURES, Observation, Prior, Search
from autotune.search.programs import program_features
from autotune.search.surrogate import PRIOR_SPREAD, Surrogate

RESNET_SHAPES = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)]
RESNET_SHAPES += [(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)]


def share_of_optimum(workload, seen):
    return min(map(workload.time_us, workload.space)) / min(workload.time_us(result.config) for result in seen)


def test_the_model_beats_random_search_in_a_million_combinations(run):
    space = Space([Branch({name: [2**power for power in range(10)] for name in "abcdef"})])

    def time_us(config):
        a, b, c, d = (math.log2(config[name]) for name in "abcd")
        return 10 + (a + b - 11) ** 2 + (a - 4) ** 2 + (c - 7) ** 2 + d

    def excess_over_optimum(sampler):
        searches = (run(Search(space, budget=64, sampler=sampler, seed=seed), time_us) for seed in range(3))
        return statistics.fmean(min(result.time_us for result in seen) - 10 for seen in searches)

    assert excess_over_optimum("model") < excess_over_optimum("random") / 3


def test_results_outweigh_the_leaning_toward_powers_of_two(run):
    space = Space([Branch({"a": range(1, 33), "b": range(1, 33)})])
    seen = run(Search(space, budget=64), lambda c: 1 + math.log2(c["a"] / 23) ** 2 + math.log2(c["b"] / 11) ** 2)
    assert min(result.time_us for result in seen) < 1.01


def test_warm_starts_halve_the_trials_of_related_shapes(run, reduction):
    tuned, cold_trials, losses = [], 0, []
    for shape in RESNET_SHAPES:
        workload = reduction(*shape)
        cold = run(Search(workload.space, budget=64), workload.time_us, noise=0.01)
        search = Search(workload.space, budget=64)
        search.learn_from([Prior(seen, workload.distance(other)) for other, seen in tuned])
        warm = run(search, workload.time_us, noise=0.01)
        tuned.append((workload, warm))
        cold_trials += len(cold)
        losses.append(share_of_optimum(workload, cold) / share_of_optimum(workload, warm))
    assert sum(len(seen) for _, seen in tuned) <= cold_trials / 2
    assert statistics.fmean(losses) < 1.01


def test_misleading_priors_are_dropped(run, reduction):
    workload = reduction(256, 28)
    search = Search(workload.space, budget=64)
    search.learn_from([Prior([Observation(config, 1 / workload.time_us(config)) for config in workload.space], 0)])
    seen = run(search, workload.time_us, lag=8)
    assert len(seen) >= 48
    assert share_of_optimum(workload, seen) > 0.98


def test_a_neighbour_that_has_only_begun_does_not_end_the_search(run, reduction):
    workload = reduction(256, 28)
    search = Search(workload.space, budget=64)
    search.learn_from([Prior(run(Search(workload.space, budget=16, seed=5), workload.time_us), 0)])
    assert len(run(search, workload.time_us)) >= 48


def test_winners_come_first_nearest_first_and_made_valid():
    knobs = {"threads": [64, 128, 256, 512], "vector": [1, 2, 4, 8]}
    space = Space([Branch({"strategy": [name], **knobs}, lambda c: c["vector"] < 8) for name in ("a", "b")])
    search = Search(space, budget=16)
    far = Observation({"strategy": "a", "threads": 64, "vector": 2}, 1.0)
    near = Observation({"strategy": "b", "threads": 1024, "vector": 8, "retired": 1}, 9.0)
    search.learn_from([Prior([far], 3), Prior([near], 1)])
    assert search.ask(2) == [{"strategy": "b", "threads": 512, "vector": 4}, far.config]


def two_peaks(narrow_us):
    """A broad peak of 10 µs, and far from it a narrow one."""

    def time_us(config):
        broad = 10 + sum((config[name] - 1) ** 2 for name in "abc") / 2
        return broad if config["mode"] else narrow_us + sum((config[name] - 6) ** 2 for name in "abc")

    return time_us


PEAKS = Space([Branch({"mode": [False, True], **dict.fromkeys("abc", range(8))})])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("keeps_trials", [True, False], ids=["trials", "winner"])
def test_a_warm_search_finds_a_peak_that_its_prior_lacks(run, seed, keeps_trials):
    earlier = run(Search(PEAKS, budget=64, seed=seed + 10), two_peaks(25))
    search = Search(PEAKS, budget=64, seed=seed)
    winner = min(earlier, key=lambda result: result.time_us)
    search.learn_from([Prior(earlier if keeps_trials else [winner], 2, has_ended=True)])
    assert min(result.time_us for result in run(search, two_peaks(6))) == 6


@pytest.mark.parametrize("seed", range(3))
def test_an_edit_that_changes_every_time_needs_half_the_trials(run, seed):
    def edited(config):
        return 0.8 * two_peaks(6)(config) * (1 + 0.01 * config["a"])

    search = Search(PEAKS, budget=64, seed=seed)
    search.learn_from([Prior(run(Search(PEAKS, budget=64, seed=seed), two_peaks(6)), 0, has_ended=True)])
    warm, cold = run(search, edited), run(Search(PEAKS, budget=64, seed=seed), edited)
    assert len(warm) <= len(cold) / 2
    assert min(result.time_us for result in warm) <= min(result.time_us for result in cold)


def test_the_opening_spreads_over_each_knob_and_spends_little_on_a_small_strategy():
    knobs = dict.fromkeys("abcd", tuple("wxyz"))
    space = Space([Branch({"strategy": ["large"], **knobs}), Branch({"strategy": ["small"], "e": range(8)})])
    openings = [Search(space, budget=64, seed=seed).ask(8) for seed in range(20)]
    small = [sum(config["strategy"] == "small" for config in configs) for configs in openings]
    assert (min(small), statistics.median(small)) == (2, 2)
    values = [len({config.get(name) for config in configs} - {None}) for configs in openings for name in knobs]
    assert statistics.fmean(values) > 3.6  # six random draws have 3.3


def test_the_opening_favours_the_middle_of_a_knobs_sizes_and_still_reaches_its_ends():
    space = Space([Branch(dict.fromkeys("abc", (16, 32, 64, 128, 256)))])
    sizes = [config["a"] for seed in range(20) for config in Search(space, budget=64, seed=seed).ask(8)]
    assert 0.08 < statistics.fmean(size in (16, 256) for size in sizes) < 0.3  # random draws have 0.4


def test_an_edits_first_round_is_all_that_a_search_needs_if_the_ranking_holds(run):
    space = Space([Branch({"x": range(1, 16), "y": range(1, 16)})])

    def time_us(config):
        return 10 + (config["x"] - 5) ** 2 + (config["y"] - 9) ** 2

    search = Search(space, budget=64, seed=1)
    search.learn_from([Prior(run(Search(space, budget=64), time_us), 0, has_ended=True)])
    for config in (asked := search.ask(16)):
        search.tell(config, 1.1 * time_us(config))
    assert (len(asked), search.stop_reason, search.study.best_params) == (12, "converged", {"x": 5, "y": 9})


@pytest.mark.parametrize(("small_us", "trials"), [(11.0, 4), (30.0, 2)], ids=["close", "clearly slower"])
def test_a_small_strategy_is_dropped_only_once_it_is_clearly_slower(run, small_us, trials):
    space = Space([Branch({"strategy": ["large"], "a": range(200)}), Branch({"strategy": ["small"], "b": range(8)})])
    seen = run(Search(space, budget=10), lambda config: 10 + config["a"] / 100 if "a" in config else small_us)
    assert sum("b" in result.config for result in seen) == trials


def test_a_program_that_is_not_built_has_its_features_estimated():
    points = np.random.default_rng(0).random((40, 3))
    threads = 32 * 2 ** (3 * points[:, 0] + 2 * points[:, 1])
    results = [Observation({}, 1.0, {"threads": each}) for each in threads[:10]]
    columns = program_features(results, points)
    column = columns[:, PROGRAM_FEATURES.index("threads")]
    assert np.corrcoef(column[10:], np.log(threads[10:]))[0, 1] > 0.99
    assert np.count_nonzero(columns.any(axis=0)) == 1


def test_the_surrogate_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    features, targets, model = rng.random((20, 3)), rng.normal(size=20), Surrogate(np.ones(3))

    def loss(at):
        model._hyperparameters = at
        precision, surprise = model._solve(features, 0.1)[2], (at - model._expected) / PRIOR_SPREAD
        return (targets @ precision @ targets - np.linalg.slogdet(precision)[1] + surprise @ surprise) / 2

    point = rng.normal(size=5)
    numeric = [(loss(point + step) - loss(point - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    model._hyperparameters = point
    assert model._gradient(features, targets, 0.1) == pytest.approx(numeric, abs=1e-4)


@pytest.fixture
def last_line_of(monkeypatch, capsys):
    def run_benchmark(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run_benchmark


def test_the_benchmark_ends_with_its_json_line(tmp_path, last_line_of):
    rows = [f"{x},{y},{'' if x == y else 1 + abs(x - 5) + abs(y - 9)}" for x in range(12) for y in range(12)]
    (tmp_path / "space.csv").write_text("\n".join(["x,y,time_ms", *rows]))
    assert last_line_of("search_quality.py", tmp_path / "space.csv", "--seeds", 1) == {"64": 1.0, "128": 1.0}


def test_columns_after_the_time_are_not_knobs(tmp_path, last_line_of):
    rows = [f"{x},{1 + abs(x - 40) / 50},{32 * x or ''},{int(x == 9)},note" for x in range(100)]
    (space := tmp_path / "space.csv").write_text("\n".join(["x,time_ms,program.threads,default,other", *rows]))
    arguments = ["--seeds", 1, "--budgets", 32, "--pending", 16, "--from-default"]
    assert last_line_of("search_quality.py", space, *arguments) == {"32": 1.0}
    assert last_line_of("warm_quality.py", space, space, "--seeds", 1, "--change", 0) == {"worst_ratio": 1.0}
    recorded = sys.modules["search_quality"].RecordedSpace(space)
    assert (recorded.defaults, recorded.features['{"x":2}']) == ([{"x": 9}], {"threads": 64})


def test_a_space_is_recorded_whole_and_can_be_replayed(tmp_path, last_line_of):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [32]}, imports=["toy_ops.py"])
    space = tmp_path / "space.csv.gz"
    assert last_line_of("record_space.py", manifest, space)["configs"] == 4
    header, *rows = gzip.decompress(space.read_bytes()).decode().split()
    assert header.startswith("block,laps,time_ms,")
    assert [",".join(row.split(",")[:2]) for row in rows] == ["8,1", "8,20", "32,1", "32,20"]
    assert last_line_of("search_quality.py", space, "--seeds", 1, "--budgets", 4) == {"4": 1.0}


def test_a_space_that_leaves_out_the_default_is_recorded_whole(tmp_path, last_line_of):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [32]}, imports=["toy_ops.py"], space={"block": [16]})
    summary = last_line_of("record_space.py", manifest, tmp_path / "space.csv.gz")
    assert summary["configs"] == 2
    assert summary["default_us"] > 0
