"""A residual add is fused into the next norm, though attention cannot be traced and the forward has decorators."""

import copy
import functools
import pickle
from collections import Counter

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.transformer import layers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import autotune

pytestmark = pytest.mark.usefixtures("without_builds")
X = torch.randn(2, 5, lm.WIDTH, generator=torch.Generator().manual_seed(0))


def checkpointed(forward):
    """As in transformers, only the outermost wrapper of a class's forward acts."""

    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        if self.is_checkpointed and type(self).forward is wrapper:
            return checkpoint(functools.partial(forward, self, **kwargs), *args, use_reentrant=False)
        return forward(self, *args, **kwargs)

    return wrapper


def naming_arguments(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return forward(**dict(zip(forward.__code__.co_varnames, args, strict=False)), **kwargs)

    return wrapper


class Cache:
    def __init__(self):
        self.rows = []


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.calls = nn.Linear(lm.WIDTH, lm.WIDTH), 0

    def forward(self, x, cache=None, scale=1.0):
        self.calls += 1
        if cache is not None:
            cache.rows.append(x)
            x = x + sum(cache.rows)
        return self.out(x * scale), None


class Plain(nn.Module):
    is_checkpointed = False

    def __init__(self, norm=lm.Norm):
        super().__init__()
        self.first, self.second, self.attention, self.mlp = norm(), norm(), Attention(), lm.Gated()
        self.across, self.gain = Attention(), nn.Parameter(torch.rand(lm.WIDTH))

    def forward(self, x, cache=None, memory=None, **kwargs):
        branch, _ = self.attention(self.first(x), cache=cache, **kwargs)
        x = x + self.gain * F.dropout(branch, 0.25, self.training)
        if memory is not None:
            x = x + self.across(self.first(x) + memory)[0]
        return x + self.mlp(self.second(x))


class Layer(Plain):
    forward = checkpointed(naming_arguments(Plain.forward))


@pytest.fixture
def fused(monkeypatch):
    """Counts the adds that an op has taken into a norm."""
    counts = Counter()
    for op in (layers.add_rms_norm, layers.add_layer_norm):

        def counted(*args, run=op.nowait, **kwargs):
            counts["adds"] += 1
            return run(*args, **kwargs)

        monkeypatch.setattr(op, "nowait", counted)
    return counts


def with_patched(model):
    return model, autotune.patch(copy.deepcopy(model), fuse=True, verbose=False)


def outcome(model, **kwargs):
    torch.manual_seed(0)
    result = model(x := X.clone().requires_grad_(), **kwargs)
    return result, torch.autograd.grad(result.sin().sum(), [x, *model.parameters()], materialize_grads=True)


def adds_fused(fused, model, patched, **kwargs):
    fused.clear()
    assert_close(outcome(patched, **kwargs), outcome(model, **kwargs), rtol=1e-4, atol=1e-4)
    return fused["adds"]


@pytest.mark.quick
@pytest.mark.parametrize("kind", [Plain, Layer])
@pytest.mark.parametrize("norm", [lm.Norm, functools.partial(nn.LayerNorm, lm.WIDTH)], ids=["written out", "layer"])
def test_the_add_after_attention_is_fused(kind, norm, fused):
    model, patched = with_patched(kind(norm))
    assert adds_fused(fused, model, patched) == 1
    assert adds_fused(fused, model.eval(), patched.eval(), scale=0.5) == 1
    assert adds_fused(fused, model, patched, memory=X.flip(0)) == 2
    for each in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)), autotune.patch(patched)):
        assert adds_fused(fused, model, each) == 1
    assert adds_fused(fused, model, autotune.unpatch(patched)) == 0
    assert adds_fused(fused, model, autotune.patch(patched, fuse=False)) == 0


def test_attention_gets_the_cache_itself(fused):
    model, patched = with_patched(Layer().eval())
    ours, theirs = Cache(), Cache()
    for _ in range(3):
        assert_close(patched(X, cache=ours), model(X, cache=theirs), rtol=1e-4, atol=1e-4)
    assert (len(ours.rows), fused["adds"]) == (3, 3)


def test_a_decorator_still_checkpoints(fused):
    model, patched = with_patched(Layer())
    model.is_checkpointed = patched.is_checkpointed = True
    assert adds_fused(fused, model, patched) == 2
    assert patched.attention.calls == model.attention.calls == 2

    class Outer(type(patched)):
        forward = checkpointed(type(patched).forward)

    patched.__class__ = Outer
    assert adds_fused(fused, model, patched, scale=2.0) == 2
    assert patched.attention.calls == 4


def test_a_compiled_layer_is_still_checkpointed():
    model, graphs = Layer(), []
    model.attention, model.is_checkpointed = Stateless(), True
    model, patched = with_patched(model.eval())
    torch.compiler.reset()
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_close(outcome(compiled), outcome(model))
    assert "tag_activation_checkpoint" in graphs[0].code


class Stateless(nn.Module):
    def forward(self, x, cache):
        with torch.autocast("cpu", enabled=False):
            return x.flip(1), None


def test_a_forward_that_is_replaced_later_runs(monkeypatch):
    model, patched = with_patched(Layer())
    monkeypatch.setattr(Layer, "forward", checkpointed(lambda self, x: self.attention(x)[0].exp()))
    model.is_checkpointed = patched.is_checkpointed = True
    assert_close(outcome(patched), outcome(model))
    assert patched.attention.calls == 2


CHANGES = {
    "eps": (lambda layer: setattr(layer.second, "eps", 0.5), 1),
    "mode": (lambda layer: layer.eval(), 1),
    "weight": (lambda layer: setattr(layer.second, "weight", nn.Parameter(layer.first.weight * 2)), 1),
    "gain": (lambda layer: setattr(layer, "gain", nn.Parameter(layer.gain * 2)), 1),
    "mlp": (lambda layer: setattr(layer, "mlp", nn.Tanh()), 1),
    "norm": (lambda layer: setattr(layer, "second", nn.Tanh()), 0),
    "hook on the norm": (lambda layer: layer.second.register_forward_pre_hook(lambda _, given: given[0] + 1), 0),
    "hook on the mlp": (lambda layer: layer.mlp.register_forward_hook(lambda _, __, out: out * 2), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_attention_may_change_what_follows_it(name, fused):
    (change, adds), (model, patched), is_due = CHANGES[name], with_patched(Layer()), False
    for each in (model, patched):
        each.attention.register_forward_hook(lambda *_, layer=each: (is_due and change(layer) and None) or None)
    assert adds_fused(fused, model, patched) == 1
    is_due = True
    assert adds_fused(fused, model, patched) == adds


class Optional(nn.Module):
    def forward(self, x, weights):
        return x if weights is None else x * 2


def passes_on_none(self, x):
    results = self.attention(x)
    x = x + self.first(results[0])
    return x + self.optional(self.second(x), results[1])


def asks_about_a_result(self, x, weights=0.5):
    branch, weights = self.attention(x)
    x = x + branch
    return self.second(x) + (x if weights is None else 0)


def overwrites_the_sum(self, x):
    x = x + self.attention(x)[0]
    x += self.mlp(self.second(x))
    return x * 2


class Overwriting(nn.Module):
    def forward(self, x, other):
        with torch.enable_grad():
            return x.add_(other) * 2


def has_the_sum_overwritten(self, x):
    x = x + self.attention(x)[0]
    return self.overwriting(x, self.second(x))


@pytest.mark.parametrize(
    ("forward", "adds"),
    [(passes_on_none, 1), (asks_about_a_result, 0), (overwrites_the_sum, 0), (has_the_sum_overwritten, 0)],
)
def test_results_of_attention_and_uses_of_the_sum(forward, adds, fused):
    model = type("Own", (Plain,), {"forward": forward})()
    model.optional, model.overwriting = Optional(), Overwriting()
    model, patched = with_patched(model.bfloat16())
    x = X.bfloat16().requires_grad_()
    found, expected = ((result := each(x), torch.autograd.grad(result.sum(), x)) for each in (patched, model))
    assert_close(found, expected, rtol=0.05, atol=0.1)
    assert fused["adds"] == adds


class Block(nn.Module):
    """As in timm's ViT."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(lm.WIDTH), nn.LayerNorm(lm.WIDTH)
        self.attention, self.mlp = lm.Gated(), lm.Gated()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def test_in_a_stack_of_blocks_the_last_add_is_fused_into_the_next_block(fused, capsys):
    model = nn.Sequential(*(Block() for _ in range(4)))
    patched = autotune.patch(copy.deepcopy(model), fuse=True)
    assert "7 add_layer_norm" in capsys.readouterr().err
    assert adds_fused(fused, model, patched) == 7
    for each in (model, patched):
        each[1].register_forward_hook(lambda _, __, out: out.mul_(2))
    assert adds_fused(fused, model, patched) == 4
