"""Linear layers that `patch` joins to their activation, their residual or their gate, where that gains."""

import copy
from types import SimpleNamespace

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.transformer import gated
from conformance import prebuild
from helpers import entries, served_by
from patch_models import net
from stored_winners import store_winner
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autotune
from autotune.core.device import choose
from autotune.runtime import dispatch, stand_in

FUSED = ("linear_activation", "linear_glu", "linear_glu_factors")
X = torch.randn(3, 5, lm.WIDTH, generator=torch.Generator().manual_seed(0))


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(lm.WIDTH, 24) / 4), nn.Parameter(torch.randn(24))

    def forward(self, x):
        shape = x.size()[:-1] + (24,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(shape)


def dense(forward, **parts):
    return net(forward, dense=nn.Linear(lm.WIDTH, lm.WIDTH), **parts)


def mlp(activation):
    parts = {"first": nn.Linear(lm.WIDTH, 24), "activation": activation, "last": nn.Linear(24, lm.WIDTH)}
    return net(lambda s, x: x + s.last(s.activation(s.first(x))), **parts)


def frozen(model):
    return model.requires_grad_(False)


def hooked(model):
    model.dense.register_forward_hook(lambda *_: None)
    return model


def used_twice(self, x):
    y = self.dense(x)
    return F.gelu(y), y


def changed_between(self, x):
    y, other = self.dense(x), x.clone()
    other.add_(1)
    return y + other


@pytest.fixture
def recorded(tmp_path):
    """The entries of a manifest for what a call runs."""

    def record(call):
        with autotune.record(file := tmp_path / "calls.yaml"):
            call()
        return entries(file)

    return record


def patched_copy(model, **options):
    return autotune.patch(copy.deepcopy(model), fuse=True, verbose=False, **options)


def with_gradients(model, x=X, run=lambda model, x: model(x)):
    x = x.clone().requires_grad_()
    return (out := run(model, x)), torch.autograd.grad(
        out.float().sin().sum(), [x, *model.parameters()], materialize_grads=True
    )


CASES = {
    "layers": (lambda: nn.Sequential(nn.Linear(lm.WIDTH, 24), nn.GELU()), ["gelu"]),
    "written out": (lambda: mlp(lm.TanhGelu()), ["gelu_tanh", "identity"]),
    "addmm": (lambda: net(lambda s, x: F.silu(s.dense(x)), dense=Conv1D()), ["silu"]),
    "gated": (lm.Gated, ["silu"]),
    "a gate with biases keeps its op": (lambda: lm.Gated(bias=True), []),
    "a norm keeps its add": (lambda: dense(lambda s, x: s.norm(s.dense(x) + x), norm=nn.LayerNorm(lm.WIDTH)), []),
    "relu saves less": (lambda: mlp(nn.ReLU()), ["identity"]),
    "frozen weights save less": (lambda: frozen(mlp(nn.GELU())), []),
    "a hook": (lambda: hooked(dense(lambda s, x: F.gelu(s.dense(x)))), []),
    "used twice": (lambda: dense(used_twice), []),
    "changed between": (lambda: dense(changed_between), []),
    "a broadcast sum": (lambda: dense(lambda s, x: s.dense(x) + x[0, 0]), []),
    "a number": (lambda: dense(lambda s, x: s.dense(x) + x.size(0)), []),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_a_recording_has_the_fused_workloads_beside_the_others(name, recorded):
    make, activations = CASES[name]
    model = patched_copy(make())
    found = recorded(lambda: model(X.clone().requires_grad_()))
    assert sorted(each.workload["activation"] for each in found if each.op.name in FUSED) == activations
    assert {"linear", "addmm"} & {each.op.name for each in found}


def test_relu_is_joined_in_inference_and_only_swapped_layers_are(recorded):
    with torch.no_grad():
        found = recorded(lambda: patched_copy(nn.Sequential(nn.Linear(lm.WIDTH, 24), nn.ReLU()))(X))
    assert [each.workload["activation"] for each in found if each.op.name in FUSED] == ["relu"]
    model = patched_copy(nn.Sequential(mlp(nn.GELU()), nn.LayerNorm(lm.WIDTH)), only=nn.LayerNorm)
    assert {each.op.name for each in recorded(lambda: model(X))} == {"layer_norm"}


@pytest.fixture
def tune(cache, recorded, monkeypatch):
    """Stores winners for a call's fused workloads, and for the gate's. PyTorch goes on serving all others."""

    monkeypatch.setattr(stand_in, "may_stand_in", lambda active: False)  # the background is slow on a busy machine

    def store(call, fused_us=1000):
        device = choose("cpu")
        times = {**dict.fromkeys(FUSED, (fused_us, 10000)), "silu_and_mul": (1000, 3000)}
        for entry in recorded(call):
            if entry.op.name in times:
                ours, theirs = times[entry.op.name]
                own = SimpleNamespace(op=entry.op, workload=entry.workload)
                store_winner(cache, own, device, entry.op.default_config(entry.workload, device), ours, torch_us=theirs)
        dispatch.forget_plans()

    with autotune.configure(allow_torch=True, on_miss="torch"):
        yield store


def second_derivatives(model):
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), [x, *model.parameters()], materialize_grads=True)


def test_tuning_joins_an_mlp_in_eager_and_compiled_code(tune):
    torch.compiler.reset()
    patched, expected = patched_copy(model := mlp(nn.GELU())), with_gradients(model)
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    assert [served_by(lambda: with_gradients(each))[1] for each in (patched, compiled)] == [{"torch": 2}, {}]  # noqa: B023
    tune(lambda: with_gradients(patched))
    for each, count in ((patched, 2), (compiled, 1)):  # the compiler keeps the add
        found, sources = served_by(lambda: with_gradients(each))  # noqa: B023
        assert sources["exact"] == count
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_close(with_gradients(patched, run=lambda *call: checkpoint(*call, use_reentrant=False)), expected)
    assert_close(second_derivatives(patched), second_derivatives(model), rtol=1e-4, atol=1e-4)

    out = patched(X.clone().requires_grad_())
    with torch.no_grad():  # PyTorch does not save a bias
        patched.first.bias.add_(1)
    out.mul_(2).sum().backward()

    for each in (model, patched := patched_copy(model)):
        each.activation.approximate = "tanh"
    found, sources = served_by(lambda: with_gradients(patched))
    assert sources["exact"] == 1
    assert_close(found, with_gradients(model))


def test_a_sum_keeps_the_dtype_and_the_layout_that_it_has(tune):
    class Added(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(lm.WIDTH, lm.WIDTH)

        def forward(self, x, residual):
            return residual + self.dense(x)

    patched, turned = patched_copy(model := Added()), X.transpose(0, 1).contiguous().transpose(0, 1)
    with torch.autocast("cpu"), torch.no_grad():
        tune(lambda: (patched(X, X), patched(X, turned)))
        for residual, sources in ((X, {"exact": 1}), (turned, {"torch": 1})):
            found, expected = served_by(lambda: patched(X, residual)), model(X, residual)  # noqa: B023
            assert found[1] == sources
            assert_close(found[0], expected, rtol=0.02, atol=0.02, check_stride=True)


def saved_bytes(model):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        model(X.clone().requires_grad_())
    return sum(each.nbytes for each in saved.values())


@pytest.mark.parametrize("remakes", [False, True])
def test_a_gated_mlp_keeps_no_more_when_it_is_joined(remakes, tune, monkeypatch):
    monkeypatch.setattr(gated, "FEWEST_REMADE", 1 if remakes else 2**24)
    patched = patched_copy(model := lm.Gated())
    tune(lambda: with_gradients(patched), fused_us=8500)  # less than PyTorch's, but the gate's own kernel saves 2000
    assert served_by(lambda: patched(X.clone().requires_grad_()))[1] == {"exact": 1, "torch": 3}
    before = saved_bytes(patched)
    tune(lambda: with_gradients(patched), fused_us=7500)
    assert served_by(lambda: patched(X.clone().requires_grad_()))[1] == {"exact": 1, "torch": 1}
    assert saved_bytes(patched) == before
    assert_close(with_gradients(patched), with_gradients(model), rtol=1e-4, atol=1e-4)
    assert_close(second_derivatives(patched), second_derivatives(model), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_training_under_autocast_on_a_card(monkeypatch):
    if choose("cuda").arch != "sm_90a":
        pytest.skip("needs Hopper")
    monkeypatch.setattr(gated, "FEWEST_REMADE", 1)
    patched = patched_copy(model := nn.Sequential(mlp(nn.GELU()), lm.Gated()).cuda())

    def lowered(model, x):
        with torch.autocast("cuda"):
            return model(x)

    names = prebuild(lambda: with_gradients(patched, X.cuda(), lowered), "cuda")
    assert names >= {"linear_activation", "linear_glu_factors"}
    assert served_by(lambda: lowered(patched, X.cuda()))[1] == {"default": 4}
    found, expected = (with_gradients(each, X.cuda(), lowered) for each in (patched, model))
    assert_close(found, expected, rtol=0.02, atol=0.05)
