"""Ordinary ops that have no reference, or a comparison of their own."""

import pytest
import tilelang.language as T
import torch
from helpers import logged_trials
from torch import Tensor

import autotune


def argmax_kernel(x, rule):
    """`first` and `last` break ties in different ways, and `least` is wrong."""
    (n,), sign = x.shape, -1 if rule == "least" else 1

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), out: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=1):
            out[0] = 0
            for i in T.serial(n):
                gain = (x[i] - x[out[0]]) * sign
                if gain >= 0 if rule == "last" else gain > 0:
                    out[0] = i

    return main


def options():
    return {
        "inputs": lambda x: {"x": x.sign()},
        "compare": lambda actual, expected, x: x[actual] == x[expected],
        "name": "position_of_max",
    }


TEMPLATE = autotune.Template(argmax_kernel, space={"rule": ["least", "first", "last"]})


def test_with_no_reference_a_miss_tunes_and_the_majority_decides(device, cache):
    @autotune.op(TEMPLATE, has_reference=False, **options())
    def position(x: Tensor) -> Tensor:
        return x.new_empty(1, dtype=torch.int64)

    x = torch.randn(32, device=device)
    with autotune.configure(allow_torch=True):
        with pytest.raises(autotune.AutotuneError, match="no winner for it to agree with"):
            position.with_config(rule="least")(x)
        assert position(x) == x.argmax()
        with pytest.raises(autotune.AutotuneError, match="disagrees with the other configs"):
            position.with_config(rule="least")(x)
        assert torch.compile(position, backend="eager", fullgraph=True)(x) == x.argmax()
        assert autotune.explain(position, x).config["rule"] != "least"
        with autotune.record(cache / "recorded.yaml"):
            assert position(x) == x.argmax()
        with pytest.raises(autotune.UnsupportedError, match="has no reference"):
            torch.vmap(position)(x[None])
    latest = {trial["config"]["rule"]: trial["status"] for trial in logged_trials(cache)}
    assert latest == {"least": "wrong", "first": "ok", "last": "ok"}

    @autotune.op(TEMPLATE, **options())
    def referred(x: Tensor) -> Tensor:
        return x.argmax(0, keepdim=True)

    result = referred.tune(x.sign(), progress=False)
    assert result.check == "matches the reference"
    assert {trial.config["rule"]: trial.status for trial in result.trials} == latest
