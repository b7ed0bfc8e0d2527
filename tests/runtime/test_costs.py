"""Whether a winner or PyTorch serves, by the times of the device, the host and the backward pass."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import H100, python, served_by, tune, winner_files, workload_of, write_manifest
from product_op import product
from stored_winners import store_winner
from torch.testing import assert_close
from toy_ops import scaled_sine

import autotune
from autotune import ops
from autotune.core.device import choose
from autotune.runtime.costs import Comparison
from autotune.runtime.selection import backward_calls, choices
from autotune.runtime.settings import Settings
from autotune.store import winners


def gradients(grad_out, a, b):
    return {"a": replayed(grad_out, b.T), "b": replayed(a.T, grad_out)}


replayed = autotune.op(*product.definition.templates, name="replayed", backward=gradients, pure_backward=True)(
    product.__wrapped__
)
A, B = torch.randn(4, 4), torch.randn(4, 4)


def store(cache, device, op, workload, ours, theirs):
    """Each side is its time on the device and, if that was measured, on the host."""
    config = op.default_config(workload, device)
    finalists = [{"config": config, "time_us": ours[0], **({"host_us": ours[1]} if ours[1:] else {})}]
    times = dict(zip(("torch_us", "torch_host_us"), theirs, strict=False))
    store_winner(
        cache, SimpleNamespace(op=op, workload=workload), device, config, ours[0], finalists=finalists, **times
    )


@pytest.mark.parametrize(("at_end", "between", "loses"), [(90, 75, False), (90, 95, True), (105, 40, True)])
def test_a_range_must_beat_pytorch_at_its_timed_size_and_on_the_mean(at_end, between, loses):
    winner = SimpleNamespace(torch_us=100, torch_between_us=80, torch_host_us=None, time_of=lambda config: at_end)
    winner.finalist = lambda config: {"between_us": between}
    assert bool(Comparison.of(winner, {}, "cuda").loss()) is loses


def store_passes(cache, device, function, arguments, needs, forward, backward):
    op, workload = function.definition, replace(workload_of(function, *arguments), requires_grad=frozenset(needs))
    store(cache, device, op, workload, *forward)
    for each in backward_calls(op, workload) if backward else ():
        store(cache, device, *each, *backward)
    return op, workload


@pytest.mark.parametrize(
    ("forward", "backward", "alone", "with_gradient"),
    [
        pytest.param([(3, 25), (4, 10)], None, "the host sets", "the host sets", id="the host is the slower"),
        pytest.param([(300, 25), (310, 10)], None, "tuned", "tuned", id="the host is hidden"),
        pytest.param([(3, 10.5), (4, 10)], None, "tuned", "tuned", id="the hosts differ by noise"),
        pytest.param([(5, 5), (4, 30)], None, "PyTorch measured", "PyTorch measured", id="the card is never slower"),
        pytest.param([(110,), (100,)], [(50,), (100,)], "PyTorch measured", "tuned", id="the backward pays"),
        pytest.param(
            [(110,), (100,)], [(97,), (100,)], "PyTorch measured", "PyTorch measured", id="it pays too little"
        ),
        pytest.param([(90,), (100,)], [(500,), (100,)], "tuned", "tuned", id="PyTorch serves a long backward"),
        pytest.param([(3,), (4,)], [(9,), (4,)], "tuned", "the host sets", id="PyTorch serves a short backward"),
        pytest.param([(3,), (4,)], [(3,), (4,)], "tuned", "tuned", id="no host times"),
        pytest.param([(3, 14), (4, 10)], [(3, 5), (4, 10)], "the host sets", "tuned", id="the hosts are summed"),
        pytest.param([(900, 90), (None,)], [(9,), (4,)], "tuned", "tuned", id="PyTorch was not timed"),
    ],
)
def test_the_choice_on_a_card(forward, backward, alone, with_gradient, cache):
    op, workload = store_passes(cache, H100, replayed, (A, B), ["a"], forward, backward)
    for needs, expected in (((), alone), (["a"], with_gradient)):
        call = replace(workload, requires_grad=frozenset(needs))
        choice = next(choices(op, call, H100, Settings(cache, "nearest", True), "nearest"))
        assert expected in choice.reason
        assert choice.source == ("exact" if expected == "tuned" else "torch")
        assert next(choices(op, call, H100, Settings(cache, "nearest", False), "nearest")).source == "exact"


@pytest.mark.parametrize(("function", "allow_native"), [(product, True), (replayed, False)])
def test_a_backward_pass_in_python_costs_more_than_short_kernels_gain(function, allow_native, cache):
    op, workload = store_passes(cache, H100, function, (A, B), ["a"], [(3,), (4,)], [(3,), (4,)])
    settings = Settings(cache, "nearest", True, allow_native=allow_native)
    assert "the host sets" in next(choices(op, workload, H100, settings, "nearest")).reason


@pytest.mark.parametrize("first", [True, False], ids=["gradient first", "gradient last"])
def test_a_call_is_served_by_whether_it_records_a_gradient(first, cache):
    store_passes(cache, choose("cpu"), product, (A, B), ["a"], [(9,), (10,)], [(11,), (10,)])
    a = A.clone().requires_grad_()
    for records in (first, not first):
        with autotune.configure(allow_torch=True), torch.set_grad_enabled(records):
            choice, (out, served) = autotune.explain(product, a, B), served_by(lambda: product(a, B))
        assert served == {choice.source: 1} == {"torch" if records else "exact": 1}
        assert choice.reason.startswith("with the backward pass") == records
        assert_close(out, A @ B)


def test_a_backward_that_calls_no_op_leaves_the_choice_to_the_forward_pass(cache):
    x = torch.randn(8, 16, requires_grad=True)
    store_passes(cache, choose("cpu"), scaled_sine, (x,), ["x"], [(9,), (10,)], None)
    with autotune.configure(allow_torch=True):
        assert autotune.explain(scaled_sine, x).source == "exact"


FIND_BACKWARD = """
    import json, sys, torch
    from dataclasses import replace
    from autotune import ops
    from autotune_kernels.embedding.definition import qat_embedding
    from autotune.core.workload import TensorSpec
    from autotune.runtime.selection import backward_calls
    x, vector, table, indices = torch.ones(2, 4, 6, 6), torch.ones(4), torch.ones(9, 4), torch.ones(2, 3).long()
    found = []
    for function, *arguments in [
        (ops.batch_norm_relu, x, vector, vector, vector, vector, True), (ops.linear, x.mT, torch.ones(4, 6), vector),
        (ops.conv2d, x, torch.ones(4, 1, 3, 3), vector, 1, 1, 1, 4), (ops.embedding, indices.flatten(), table),
        (ops.embedding_bag, indices, table), (ops.add, x, torch.ones(6)), (ops.sigmoid, x), (ops.mm, table, table.T),
        (ops.fake_quantize_per_tensor_affine, x, 0.1, 0, 0, 255), (qat_embedding, indices.flatten(), table),
    ]:
        op = function.definition
        bound = op.signature.bind(*arguments)
        bound.apply_defaults()
        tensors = {name: each for name, each in bound.arguments.items() if isinstance(each, torch.Tensor)}
        workload = op.workload(bound.arguments | {name: TensorSpec.of(each) for name, each in tensors.items()})
        needs = {name for name, each in tensors.items() if each.is_floating_point()} - set(op.mutates)
        found.append(len(backward_calls(op, replace(workload, requires_grad=frozenset(needs)))))
    print(json.dumps([found, [name for name in ("tilelang", "torch._dynamo", "sympy") if name in sys.modules]]))
"""


def test_finding_the_backward_ops_imports_nothing_slow():
    assert python(FIND_BACKWARD) == [[1, 3, 3, 1, 1, 1, 1, 2, 1, 2], []]


@pytest.mark.gpu
def test_the_finals_time_the_host(cache, tmp_path):
    tune(write_manifest(tmp_path, "sigmoid", {"input_shape": [64]}), cache_dir=cache, device="cuda", trials=2)
    winner = winners._read(winner_files(cache)[0])
    assert all(1 < each < 1000 for each in (winner.torch_host_us, *(each["host_us"] for each in winner.finalists)))
    with autotune.configure(allow_torch=True):
        x = torch.randn(64, device="cuda")
        assert served_by(lambda: ops.sigmoid(x))[1] == {autotune.explain(ops.sigmoid, x).source: 1}
