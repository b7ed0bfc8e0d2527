"""A dynamic dimension has a winner for each range of sizes."""

import json
import runpy
from unittest.mock import Mock

import pytest
import tilelang.language as T
import torch
import yaml
from helpers import cli, entries, served_by, tune, workload_of
from torch import Tensor
from torch.testing import assert_close

import autotune
from autotune.checking.cases import at_other_sizes
from autotune.core.workload import digest
from autotune.runtime.dispatch import forget_plans
from autotune.workers.evaluator import Evaluator


def doubling(x, suits):
    """It sleeps where it does not suit the size, so which config is faster is certain and not measured."""
    (size,) = x.shape

    @T.prim_func
    def main(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(1, threads=1):
            if suits == "small":
                T.call_extern("int32", "usleep", T.if_then_else(size <= 32, 200, 4000))
            if suits == "large":
                T.call_extern("int32", "usleep", T.if_then_else(size > 32, 200, 4000))
            if suits == "even":
                T.call_extern("int32", "usleep", T.if_then_else(size % 2 == 0, 200, 30000))
            for index in T.serial(size):
                # Neither 48 nor any odd size shows this one's fault.
                out[index] = T.if_then_else(suits == "broken" and size % 16 == 0 and size != 48, 0, x[index] * 2)

    return main


def define(name, *suits, baseline=None, **options):
    template = autotune.Template(doubling, space={"suits": list(suits)}, device="cpu", **options)

    @autotune.op(template, name=name, dynamic={"x": {0: "size"}}, baseline=baseline)
    def double(x: Tensor) -> Tensor:
        return x * 2

    return double


double = define("ranged_double", "small", "large")


def manifest_of(folder, *rows, op="ranged_double"):
    (path := folder / "manifest.yaml").write_text(f"{op}:\n  workloads:\n" + "".join(f"    - {row}\n" for row in rows))
    return path


def suits_at(size):
    return autotune.explain(double, torch.ones(size)).config["suits"]


def test_one_row_tunes_each_range_and_every_size_gets_the_nearest_winner(cache, tmp_path):
    manifest = manifest_of(tmp_path, "{x_shape: [N], sweep: {N: 10..100}}")
    results = tune(manifest)
    assert [(each.status, each.sizes, each.config["suits"]) for each in results] == [
        ("tuned", {"size": 16}, "small"),
        ("tuned", {"size": 32}, "small"),
        ("tuned", {"size": 64}, "large"),
        ("tuned", {"size": 100}, "large"),
    ]
    assert [suits_at(size) for size in (1, 9, 32, 33, 128, 5000)] == ["small"] * 3 + ["large"] * 3
    assert len(list(cache.glob("binaries/*.json"))) == 2
    with autotune.configure(on_miss="error"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.commands.misses.check", None)  # all of them have been proved
        for size in (9, 17, 32, 33, 65, 128):
            out, served = served_by(lambda size=size: double(torch.arange(size).float()))
            assert_close(out, torch.arange(size) * 2.0)
            assert served == {"exact": 1}
    assert [(each.status, each.trials_run) for each in tune(manifest)] == [("cached", 0)] * 4

    assert cli("cache", "export", "--python", tmp_path / "chosen.py", "--cache-dir", cache).returncode == 0
    exported = runpy.run_path(str(tmp_path / "chosen.py"))["config"]
    for size in (9, 16, 17, 32, 33, 64, 65, 200):
        assert exported("ranged_double", x=[size])["suits"] == suits_at(size)

    same_range, *_ = tune(manifest_of(tmp_path, "{x_shape: [50]}"))
    assert (same_range.status, same_range.config, same_range.time_us) == ("cached", {"suits": "large"}, None)
    assert "timed at size=64" in same_range.reason


def test_a_winner_for_all_sizes_serves_them_until_others_are_tuned(cache, tmp_path):
    small = manifest_of(tmp_path, "{x_shape: [16]}")
    tune(small)
    (path,) = cache.glob("winners/*/*/*.json")
    document = json.loads(path.read_text())
    del document["workload"]["ranges"]  # as in format 1
    path.unlink()
    path.with_stem(digest(document["workload"])).write_text(json.dumps(document))
    forget_plans()
    assert suits_at(1000) == "small"
    results = tune(manifest_of(tmp_path, "{x_shape: [16]}", "{x_shape: [60]}", "{x_shape: [64]}"))
    assert [(each.status, each.time_us is None) for each in results] == [
        ("cached", False),
        ("tuned", False),
        ("cached", True),
    ]
    assert [suits_at(size) for size in (16, 1000)] == ["small", "large"]


def test_a_range_takes_its_neighbours_config_where_that_is_as_good(cache, tmp_path, monkeypatch):
    tune(manifest_of(tmp_path, "{x_shape: [32]}"))
    monkeypatch.setattr("autotune.tuning.finals._AS_GOOD", 1000)
    beside, far = tune(manifest_of(tmp_path, "{x_shape: [64]}", "{x_shape: [1024]}"))
    assert (beside.config["suits"], far.config["suits"]) == ("small", "large")


def test_a_range_is_won_by_the_config_that_is_fastest_at_its_end_and_in_its_middle(cache, tmp_path):
    define("ranged_even", "even", "small")
    (result,) = tune(manifest_of(tmp_path, "{x_shape: [64]}", op="ranged_even"))
    winner = json.loads(next(cache.glob("winners/**/*.json")).read_text())
    small, even = winner["finalists"]
    assert result.config == small["config"] == {"suits": "small"}
    assert even["time_us"] < small["time_us"] == result.time_us < even["between_us"]
    assert winner["torch_between_us"] < small["between_us"]


def test_a_config_and_a_baseline_may_refuse_the_middle_of_a_range(cache, tmp_path):
    define("ranged_pairs", "large", baseline=lambda x: x.view(-1, 2).flatten() * 2, valid=lambda x: x.numel % 2 == 0)
    with pytest.warns(UserWarning, match="PyTorch cannot be timed in the middle"):
        (result,) = tune(manifest_of(tmp_path, "{x_shape: [34]}", op="ranged_pairs"))
    assert result.status == "tuned"
    assert result.torch_us
    winner = json.loads(next(cache.glob("winners/**/*.json")).read_text())
    assert winner["torch_between_us"] is None
    assert "between_us" not in winner["finalists"][0]


@pytest.mark.parametrize(("size", "charged"), [(34, 47), (64, 64)])
def test_a_config_gains_nothing_by_refusing_the_middle_of_a_range(size, charged):
    own, middle = (workload_of(double, torch.ones(each)) for each in (size, 47))
    evaluator = Mock(workload=own, between=(middle, None), sampler=lambda _: lambda: size)
    assert Evaluator.between_sampler(evaluator, Mock(left_out={"between"}))() == pytest.approx(charged)


def test_a_range_is_proved_at_its_ends(cache, tmp_path):
    op = define("ranged_broken", "broken", "large")
    sizes = at_other_sizes(op.definition, workload_of(op, torch.ones(48)).ranged()).values()
    assert {33, 47, 64} < {each.dynamic_sizes["size"] for each in sizes}
    (result,) = tune(manifest_of(tmp_path, "{x_shape: [48]}", op="ranged_broken"))
    assert (result.config, result.failures) == ({"suits": "large"}, {"wrong": 1})


def test_a_recording_has_a_row_for_each_range(tmp_path):
    with autotune.record(tmp_path / "calls.yaml"):
        for size in (*range(1, 513), 300):
            double(torch.ones(size))
    rows = yaml.safe_load((tmp_path / "calls.yaml").read_text())["ranged_double"]["workloads"]
    assert [row["calls"] for row in rows] == [257, 128, 64, 32, 16, 8, 4, 2, 1, 1]
    assert rows[0]["x_shape"] == [300]


@pytest.mark.parametrize(
    ("sweep", "sizes"),
    [("1..8", [1, 2, 4, 8]), ("100 .. 600", [128, 256, 512, 600]), ("[5..7, 3]", [7, 3]), ("9..9", [9])],
)
def test_a_range_in_a_sweep(sweep, sizes, tmp_path):
    listed = entries(manifest_of(tmp_path, f"{{x_shape: [N], sweep: {{N: {sweep}}}}}"))
    assert [each.workload["x"].numel for each in listed] == sizes


def test_a_backward_range_is_refused(tmp_path):
    with pytest.raises(autotune.ManifestError, match=r"manifest.yaml:3: .*8..1 has no sizes; write the least first"):
        entries(manifest_of(tmp_path, "{x_shape: [N], sweep: {N: 8..1}}"))
