"""`with_config` runs the config that it is given, or raises."""

from functools import partial
from unittest import mock

import pytest
import torch
from helpers import served_by, workload_of
from marked_op import block_and_mark, marked
from small_kernels import doubling, mapped
from stored_winners import store_winner
from torch.utils.flop_counter import FlopCounterMode

import autotune
from autotune import ops
from autotune.core.device import choose
from autotune.manifest.entries import Entry
from autotune.runtime.pinned import PinnedDispatcher


@pytest.fixture(autouse=True)
def as_users_have_it():
    with autotune.configure(allow_torch=True, on_miss="torch"):
        yield


def test_it_runs_that_config_with_its_gradient_and_leaves_the_op_alone(device):
    assert block_and_mark(marked.with_config(mark=2), device=device) == (4, 2)
    assert block_and_mark(marked, device=device) == (0, 0)  # PyTorch
    x = torch.randn(64, device=device, requires_grad=True)
    y, sources = served_by(lambda: marked.with_config(mark=2)(x))
    y.backward(x.detach())
    torch.testing.assert_close((y, x.grad), (2 * x, 2 * x))
    assert sources == {"default": 1}


def test_a_warm_call_makes_no_function_and_no_plan():
    x = torch.randn(64)
    first = marked.with_config(mark=2)
    first(x)
    with mock.patch.object(PinnedDispatcher, "_resolve", side_effect=AssertionError):
        assert marked.with_config(mark=2) is first
        first(x)
    assert marked.with_config(mark=[1]) is marked.with_config(mark=[1]) is not marked.with_config(mark=[True])
    assert marked.with_config(mark=1) is not marked.with_config(mark=True)


def test_other_knobs_keep_the_winners_values_even_where_pytorch_was_faster(cache):
    x = torch.zeros(64)
    entry = Entry(marked.definition, "", workload_of(marked, x))
    store_winner(cache, entry, choose("cpu"), {"block": 8, "mark": 2, "fault": "none"}, torch_us=0.1)
    assert autotune.explain(marked, x).source == "torch"
    assert autotune.explain(marked.with_config(), x).source == "exact"
    assert autotune.explain(marked.with_config(mark=7), x).config == {"block": 8, "mark": 7, "fault": "none"}
    assert autotune.explain(marked.with_config(mark=7).with_config(block=4), x[:32]).config["mark"] == 7
    assert autotune.explain(marked.with_config(mark=7), x[:32]).config == {"block": 4, "mark": 7, "fault": "none"}


def test_a_listed_config_gets_no_knobs_of_another():
    op = doubling(lambda x, block, extra=0: mapped(x, lambda v: 2 * v), space=[{"block": 1, "extra": 1}, {"block": 2}])
    assert autotune.explain(op.with_config(block=2), torch.ones(8)).config == {"block": 2}
    assert autotune.explain(op.with_config(extra=3), torch.ones(8)).config == {"block": 1, "extra": 3}


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"blok": 8}, "marked has no knob 'blok'; did you mean 'block'"),
        ({"block": "8"}, "the knob block of marked cannot be '8'"),
        ({"block": 7}, r"`valid` of marked_kernel refuses the config \{'block': 7.* for marked\(x: float32\[64\]\)"),
        ({"strategy": "other"}, "no cpu strategy 'other'; known: marked_kernel"),
        ({"block": object()}, "a knob cannot be <object"),
    ],
)
def test_bad_knobs_are_refused_by_name(knobs, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        marked.with_config(**knobs)(torch.ones(64))


def test_a_function_does_not_pass_for_its_namesake():
    def twice(value):
        return 2 * value

    op = doubling(mapped, space={"formula": [twice]})
    assert autotune.explain(op.with_config(formula=twice), torch.ones(8)).config == {"formula": "twice"}

    def twice(value):
        return value + value

    with pytest.raises(autotune.ArgumentError, match="only the functions that its space lists"):
        op.with_config(formula=twice)(torch.ones(8))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong", "failed its check: out differs from the reference"),
        ("raises", r'(?s)this tile is not my size\none.*four.*marked_op.py", line \d+, in marked_kernel'),
    ],
)
def test_a_failure_is_raised_in_full_at_every_call(fault, message):
    for _ in range(2):
        with pytest.raises(autotune.BuildError, match=message):
            marked.with_config(fault=fault)(torch.ones(64))


def test_pytorch_never_stands_in():
    pinned = marked.with_config(mark=2)
    with FlopCounterMode(display=False):
        assert block_and_mark(pinned) == (4, 2)
    for call in (partial(pinned, torch.ones(64).to_sparse()), partial(torch.func.vmap(pinned), torch.ones(2, 64))):
        with pytest.raises(autotune.UnsupportedError, match=r"marked.with_config\(mark=2\) cannot serve this call"):
            call()


def test_it_waits_even_within_a_call_that_does_not(cache):
    ran = []

    def route(x):
        ran.append(block_and_mark(marked.with_config(mark=2)))
        return torch.neg, {"input": x}

    @autotune.op(autotune.Template(mapped), route=route)
    def outer(x):
        return -x

    outer.nowait(torch.ones(8))
    assert ran == [(4, 2)]


def test_a_compiled_graph_keeps_each_config():
    outside = marked.with_config(mark=2)

    def model(x):
        return outside(x) + marked.with_config(mark=2)(x) - marked.with_config(mark=1)(x)

    assert block_and_mark(torch.compile(model, fullgraph=True, backend="aot_eager")) == (4, 3)


def test_a_route_keeps_the_config():
    x, out = torch.randn(64), torch.empty(64)
    with pytest.raises(autotune.ArgumentError, match="has no knob 'blok'"):
        ops.sigmoid.with_config(blok=1)(x, out=out)
    with pytest.raises(autotune.ArgumentError, match="has no knob 'blok'"):
        ops.conv2d.with_config(blok=1)(torch.ones(3, 8, 8), torch.ones(4, 3, 3, 3))

    @autotune.op(autotune.Template(mapped), route=lambda x: (torch.neg, {"input": x}))
    def routed_away(x):
        return -x

    with pytest.raises(autotune.UnsupportedError, match="passes this call to neg, which is no op"):
        routed_away.with_config()(x)


def test_an_op_that_turns_out_to_have_two_results_keeps_the_config():
    @autotune.op(autotune.Template(mapped, space={"block": [1]}))
    def pair_of(x):
        return x, -x

    with pytest.raises(autotune.ArgumentError, match="has no knob 'blok'"):
        pair_of.with_config(blok=1)(torch.ones(8))
