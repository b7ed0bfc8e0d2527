"""Whether a fused op or the separate calls serve, by their stored times."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import workload_of
from product_op import product
from stored_winners import store_winner
from toy_ops import scaled_sine

import autotune
from autotune.core.device import choose
from autotune.runtime import dispatch
from autotune.watching import FusedCall


def gradient(grad_out, x):
    return {"x": scaled_sine(grad_out * x)}


def twin(name, **options):
    return autotune.op(*scaled_sine.definition.templates, name=name, scalars=["factor"], **options)(
        scaled_sine.__wrapped__
    )


joined, lazy = twin("joined", backward=gradient), twin("lazy", torch_if_untuned=True)
apart = twin("apart", backward=gradient)
X = torch.randn(8, 16)
ALONE = FusedCall(joined, lambda x: scaled_sine(scaled_sine(x)).relu())


@pytest.fixture(autouse=True)
def default_settings(cache):
    torch.compiler.reset()
    with autotune.configure(allow_torch=True):
        yield


def store(cache, function, ours, theirs, x=X):
    op, workload, device = function.definition, workload_of(function, x), choose("cpu")
    entry = SimpleNamespace(op=op, workload=replace(workload, requires_grad=frozenset()))
    store_winner(cache, entry, device, op.default_config(workload, device), ours, torch_us=theirs)
    dispatch.forget_plans()  # as tuning does


@pytest.mark.parametrize(
    ("fused", "separate", "reason"),
    [
        ((70, 100), (30, 40), "the fused call serves"),
        ((85, 100), (30, 40), "the unfused code measured 80.00 µs"),  # each of two calls gains 10
        ((95, 100), (50, 40), "the fused call serves"),
        ((105, 100), (50, 40), "PyTorch measured"),
        ((10, 100), None, "scaled_sine(x: float32[8, 16]) has no times"),
        (None, (30, 40), "joined has no winner"),
    ],
)
def test_one_op_must_beat_pytorch_by_more_than_the_separate_kernels_do(fused, separate, reason, cache):
    for function, times in ((joined, fused), (scaled_sine, separate)):
        if times:
            store(cache, function, *times)
    assert reason in ALONE.explain(X)
    assert ALONE.serves(X) is (reason == "the fused call serves")
    assert not ALONE.serves(X[:4])


def test_a_separate_op_that_pytorch_serves_needs_no_winner(cache):
    store(cache, joined, 99, 100)
    assert FusedCall(joined, lambda x: lazy(x)).serves(X)


def test_it_is_idle_until_the_op_is_tuned_or_the_settings_change(cache):
    assert not ALONE.serves(X)
    assert ALONE.is_idle()
    with autotune.configure(allow_torch=False):
        assert ALONE.serves(X)
        assert not ALONE.is_idle()
        assert "no cpu template covers" in ALONE.explain(X.double())
        assert not ALONE.serves(X.to_sparse())
        assert not ALONE.serves(X.to("meta"))
        assert not ALONE.serves(None)
    store(cache, joined, 10, 100)
    store(cache, scaled_sine, 30, 40)
    assert not ALONE.is_idle()
    assert ALONE.serves(X)


def test_it_is_idle_for_a_shape_that_no_winner_has(cache):
    store(cache, joined, 10, 100)
    assert [ALONE.is_idle(each) for each in (X, X[:4], None)] == [False, True, False]
    with autotune.configure(allow_torch=False):
        assert not ALONE.is_idle(X[:4])
    store(cache, joined, 10, 100, X[:4])
    assert not ALONE.is_idle(X[:4])


def test_a_compiled_graph_too_is_idle_for_a_shape_that_no_winner_has(cache):
    compiled = torch.compile(lambda x: x + ALONE.is_idle(x), backend="eager", fullgraph=True, dynamic=False)
    store(cache, joined, 10, 100)
    assert torch.equal(compiled(X), X)
    assert torch.equal(compiled(X[:4]), X[:4] + 1)
    store(cache, joined, 10, 100, X[:4])
    assert torch.equal(compiled(X[:4]), X[:4])


def test_a_checkpoint_does_not_see_the_question():
    def step(x):
        return x.sin() if ALONE.serves(x) else x.cos()

    x = X.clone().requires_grad_()
    with autotune.configure(allow_torch=False):
        torch.utils.checkpoint.checkpoint(step, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, X.cos())


@pytest.mark.parametrize("tensors", [False, True])
def test_a_recording_gets_the_fused_workloads_and_runs_the_separate_ones(tensors, tmp_path):
    call, x = FusedCall(joined, lambda x: product(x, x)), X.clone().requires_grad_()
    with autotune.record(tmp_path / "calls.yaml", tensors=tensors):
        assert not any(call.serves(x) for _ in range(3))
    recorded = yaml.safe_load((tmp_path / "calls.yaml").read_text())
    assert [recorded[name]["workloads"][0]["calls"] for name in ("joined", "scaled_sine")] == [3, 3]


def test_a_recording_counts_once_a_backward_call_that_both_sides_make(tmp_path):
    call, x = FusedCall(joined, apart), X.clone().requires_grad_()
    with autotune.record(tmp_path / "calls.yaml"):
        assert not call.serves(x)
        apart(x).backward(X)
    recorded = yaml.safe_load((tmp_path / "calls.yaml").read_text())
    assert [row["calls"] for row in recorded["scaled_sine"]["workloads"]] == [1]


def test_a_compiled_graph_follows_tuning(cache):
    graphs = []
    compiled = torch.compile(
        lambda x: x + 1 if not ALONE.is_idle() and ALONE.serves(x) else x - 1,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for function, times, change, count in ((joined, (10, 100), -1, 2), (scaled_sine, (30, 40), 1, 3)):
        assert torch.equal(compiled(X), X - 1)
        store(cache, function, *times)
        assert torch.equal(compiled(X), X + change)
        assert len(graphs) == count
    torch._dynamo.mark_dynamic(varying := X.clone(), 0)
    torch.compiler.reset()
    assert torch.equal(compiled(varying), X - 1)
