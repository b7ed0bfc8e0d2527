"""Equal workloads are one row and one search, and each gets a winner of its own."""

import json
from dataclasses import replace

import pytest
import torch
import yaml
from autotune_kernels.pointwise.definition import sum_to_shape
from helpers import entries, served_by, tune, winner_files, workload_of, write_manifest
from toy_ops import scaled_sine

import autotune
from autotune import ops


def test_products_are_equal_exactly_where_they_read_the_same_memory():
    x, weight, bias = torch.ones(6, 8), torch.ones(4, 8), torch.ones(4)
    by_columns = torch.ones(8, 4)
    groups = [
        [(ops.linear, x, weight), (ops.linear, x.view(2, 3, 8), weight), (ops.mm, x, weight.t())],
        [(ops.linear, x.view(3, 2, 8), weight, bias), (ops.addmm, bias, x, weight.t())],
        [(ops.mm, x, by_columns), (ops.linear, x, by_columns.t())],
        [(ops.addmm, torch.ones(6, 4), x, weight.t())],
        [(ops.linear, x.view(3, 2, 8).transpose(0, 1), weight)],
        [(ops.linear, torch.ones(8, 6).t(), weight)],
        [(ops.linear, torch.ones(49)[1:].view(6, 8), weight)],
        [(ops.linear, x.half(), weight.half())],
        [(sum_to_shape, x, (8,)), (sum_to_shape, x.view(2, 3, 8), (8,))],
        [(sum_to_shape, x.view(2, 3, 8), (3, 8))],
    ]
    keys = [{call[0].definition.plainest(workload_of(*call)).key for call in group} for group in groups]
    assert [len(each) for each in keys] == [1] * len(groups) == [1] * len(set().union(*keys))
    assert keys[0] == {workload_of(ops.linear, x, weight).key}


def test_recorded_products_are_one_row_whose_winner_serves_each_with_no_build(tmp_path, cache):
    x, weight = torch.randn(6, 8), torch.randn(4, 8)

    def program():
        return [ops.linear(x.view(2, 3, 8), weight), ops.mm(x, weight.t()), ops.linear(x, weight)]

    with autotune.record(manifest := tmp_path / "model.yaml"):
        expected = program()
    (row,) = (row for entry in yaml.safe_load(manifest.read_text()).values() for row in entry["workloads"])
    assert (row["input_shape"], row["calls"], sorted(row["also"])) == ([6, 8], 3, ["linear", "mm"])
    results = tune(manifest, trials=2)
    assert [(each.trials_run, each.config) for each in results] == [(count, results[0].config) for count in (2, 1, 1)]
    built = sorted(cache.rglob("*.so"))
    with autotune.configure(on_miss="error"):
        found, served = served_by(program)
    assert (served, sorted(cache.rglob("*.so"))) == ({"exact": 3}, built)
    assert built
    torch.testing.assert_close(found, expected)


@pytest.fixture
def flat(monkeypatch):
    def flattened(workload, x):
        return replace(workload, tensors={"x": replace(x, shape=(x.numel,))})

    monkeypatch.setattr(scaled_sine.definition, "same_as", flattened, raising=False)
    monkeypatch.setitem(autotune.definition.registry._ops, "scaled_sine", scaled_sine.definition)


@pytest.mark.usefixtures("flat")
def test_an_equal_workload_follows_when_the_search_goes_on(tmp_path, cache):
    manifest = write_manifest(tmp_path, "scaled_sine", {"x_shape": [4000]}, {"x_shape": [4, 1000]})
    assert [each.config["laps"] for each in tune(manifest, trials=1)] == [20, 20]
    first, second = tune(manifest, trials=4)
    assert (first.config["laps"], second.config, second.trials_run) == (1, first.config, 1)
    assert [each.status for each in tune(manifest, trials=4)] == ["cached", "cached"]


@pytest.mark.usefixtures("flat")
def test_a_workload_on_which_the_shared_config_fails_is_searched(tmp_path, cache, monkeypatch):
    (template,) = scaled_sine.definition.templates

    def kernel(x, device, block, laps, right=template.kernel):
        assert x.ndim == 1 or laps > 1
        return right(x, device, block, laps)

    monkeypatch.setattr(template, "kernel", kernel)
    rows = {"x_shape": [4000]}, {"x_shape": [4, 1000]}
    results = tune(write_manifest(tmp_path, "scaled_sine", *rows, space={"block": [8]}))
    assert [(each.status, each.config["laps"]) for each in results] == [("tuned", 1), ("tuned", 20)]
    assert {json.loads(path.read_text())["search"]["stop"] for path in winner_files(cache)} == {"exhausted"}


ROW = {"m": 6, "n": 4, "k": 8}


def test_also_takes_the_rows_dtypes_devices_and_tags(tmp_path):
    also = {"mm": [ROW, {**ROW, "dtype": "float32"}]}
    path = write_manifest(tmp_path, "linear", {**ROW, "dtypes": ["half"], "device": "cpu", "tags": "a", "also": also})
    found = [
        (each.op.name, each.workload["input"].dtype, each.calls, each.devices, each.tags) for each in entries(path)
    ]
    rows = [("linear", "float16", 1), ("mm", "float16", 0), ("mm", "float32", 0)]
    assert found == [(*row, ("cpu",), ("a",)) for row in rows]


@pytest.mark.parametrize(
    ("also", "cause"),
    [
        ([ROW], "also lists rows by op"),
        ({"mm": [3]}, "also lists rows by op"),
        ({"liner": [ROW]}, "did you mean 'linear'"),
        ({"mm": [{**ROW, "also": {}}]}, "can have no also"),
        ({"mm": [{"m": 6}]}, "give m, n and k"),
    ],
)
def test_a_wrong_also_is_named(tmp_path, also, cause):
    with pytest.raises(autotune.ManifestError, match=rf"manifest.yaml:\d+: .*{cause}"):
        entries(write_manifest(tmp_path, "linear", {**ROW, "also": also}))
