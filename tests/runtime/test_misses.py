"""What bounds the cost of untuned calls, and what serves a winner whose grid barrier is turned off."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import served_by, tune, winner_files, write_manifest
from torch.testing import assert_close
from toy_ops import scaled_sine

import autotune
from autotune import ops
from autotune.runtime import build_limit as allowance
from autotune.runtime import dispatch


def normalise(shapes, device):
    for shape in shapes:
        x = torch.randn(shape, device=device)
        assert_close(ops.batch_norm(x, None, None, training=True), F.batch_norm(x, None, None, training=True))


def test_two_hundred_batch_sizes_build_a_bounded_number_of_kernels(device, cache, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_PLANS", 50)
    _, served = served_by(lambda: normalise([(size, 3, 20) for size in [*range(1, 201), 1]], device))
    assert served == {"default": 201}
    assert len(list(cache.glob("binaries/*.json"))) <= (3 if device == "cpu" else 12)
    assert len(ops.batch_norm.dispatcher.plans) <= 50
    reasons = [
        autotune.explain(ops.batch_norm, torch.empty(shape, device=device), None, None, training=True).reason
        for shape in ((2, 3, 20), (300, 3, 20), (300, 4, 20))
    ]
    assert ["for batch from 257 to 512" in reason for reason in reasons] == [False, True, False]


def test_lengths_past_the_limit_share_a_generic_kernel(device, cache, monkeypatch):
    monkeypatch.setattr(allowance, "PER_OP", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, served = served_by(lambda: normalise([(4, 3, size) for size in range(20, 44, 4)], device))
    assert served == {"default": 6}
    assert len(list(cache.glob("binaries/*.json"))) == 3  # for one size, for any batch, and for any shape
    (warning,) = [each for each in caught if each.category is autotune.AutotuneWarning]
    assert "a kernel for any shape" in str(warning.message)


def test_an_op_with_no_generic_kernel_falls_back_on_torch(cache, monkeypatch):
    monkeypatch.setattr(allowance, "PER_OP", 1)
    scaled_sine(torch.ones(8))
    with pytest.raises(autotune.UnsupportedError, match="1 untuned workloads, which is the limit"):
        scaled_sine(torch.ones(8, 8))
    with autotune.configure(allow_torch=True), pytest.warns(autotune.AutotuneWarning, match="PyTorch serves further"):
        _, served = served_by(lambda: [scaled_sine(torch.ones(8, 8)), scaled_sine(torch.ones(8))])
    assert served == {"torch": 1, "default": 1}


def test_the_runner_up_serves_when_grid_barriers_are_off(tmp_path, cache):
    (result,) = tune(write_manifest(tmp_path, "scaled_sine", {"x_shape": [32]}, imports=["toy_ops.py"]))
    (path,) = winner_files(cache)
    winner, x = json.loads(path.read_text()), torch.randn(32)
    for finalist in winner["finalists"]:
        finalist["grid_barrier"] = finalist["config"]["laps"] == 1
    path.write_text(json.dumps(winner))
    runner_up = next(each["config"] for each in winner["finalists"] if not each["grid_barrier"])
    assert autotune.explain(scaled_sine, x).config == result.config != runner_up
    with autotune.configure(allow_grid_barriers=False):
        choices = [autotune.explain(scaled_sine, each) for each in (x, torch.randn(64))]
        assert [(choice.source, choice.config) for choice in choices] == [("exact", runner_up), ("nearest", runner_up)]
        assert_close(scaled_sine(x), 2 * x.sin())


@pytest.mark.gpu
def test_a_winner_with_a_grid_barrier_runs_beside_a_busy_stream_and_can_be_turned_off(tmp_path, cache):
    row = {"x_shape": [128, 64, 112, 112], "dtypes": ["float16"], "training": True}
    tune(write_manifest(tmp_path, "batch_norm", row), device="cuda", trials=2)  # the defaults of `channel` and `grid`
    (path,) = winner_files(cache)
    winner = json.loads(path.read_text())
    configs = {finalist["grid_barrier"]: finalist["config"] for finalist in winner["finalists"]}
    path.write_text(json.dumps(winner | {"config": configs[True]}))  # whichever won on a card that others may share
    x, matrix = torch.randn(row["x_shape"], dtype=torch.float16, device="cuda"), torch.randn(2048, 2048, device="cuda")
    arguments, other = (x, *(torch.ones(64, device="cuda") for _ in range(4)), True), torch.cuda.Stream()
    for allowed, strategy in ((True, "grid"), (False, "channel")):
        with autotune.configure(allow_grid_barriers=allowed):
            assert autotune.explain(ops.batch_norm, *arguments).config["strategy"] == strategy
            first = ops.batch_norm(*arguments)
            assert_close(first, F.batch_norm(*arguments), rtol=2e-3, atol=2e-3)
            for _ in range(10):
                with torch.cuda.stream(other):
                    matrix @ matrix
                assert torch.equal(ops.batch_norm(*arguments), first)
