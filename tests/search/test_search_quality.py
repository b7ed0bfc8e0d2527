import gzip
import json
import math
import runpy
import statistics
import sys

import numpy as np
import pytest
from helpers import ROOT, write_manifest
from scipy.optimize import approx_fprime

from autotune.core.space import Branch, Space
from autotune.search import Observation, Prior, Search
from autotune.search.surrogate import Surrogate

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


def test_the_surrogate_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    data = (rng.random((20, 3)), rng.normal(size=20), 0.1)
    model, point = Surrogate(np.ones(3)), rng.normal(size=5)
    numeric = approx_fprime(point, lambda at: model._loss(at, *data)[0], 1e-6)
    assert model._loss(point, *data)[1] == pytest.approx(numeric, abs=1e-3)


@pytest.fixture
def last_line_of(monkeypatch, capsys):
    def run_benchmark(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run_benchmark


def test_the_benchmark_ends_with_its_json_line(tmp_path, last_line_of):
    rows = [f"{x},{y},{'' if x == y else 1 + abs(x - 5) + abs(y - 9)}" for x in range(12) for y in range(12)]
    (tmp_path / "space.csv").write_text("\n".join(["x,y,time_ms", *rows]))
    assert last_line_of("search_quality.py", tmp_path / "space.csv", "--seeds", 1) == {"64": 1.0, "128": 1.0}


def test_a_space_is_recorded_whole_and_can_be_replayed(tmp_path, last_line_of):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [32]}, imports=["toy_ops.py"])
    space = tmp_path / "space.csv.gz"
    assert last_line_of("record_space.py", manifest, space)["configs"] == 4
    header, *rows = gzip.decompress(space.read_bytes()).decode().split()
    assert header == "block,laps,time_ms"
    assert [row.rpartition(",")[0] for row in rows] == ["8,1", "8,20", "32,1", "32,20"]
    assert last_line_of("search_quality.py", space, "--seeds", 1, "--budgets", 4) == {"4": 1.0}


def test_a_space_that_leaves_out_the_default_is_recorded_whole(tmp_path, last_line_of):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [32]}, imports=["toy_ops.py"], space={"block": [16]})
    summary = last_line_of("record_space.py", manifest, tmp_path / "space.csv.gz")
    assert summary["configs"] == 2
    assert summary["default_us"] > 0
