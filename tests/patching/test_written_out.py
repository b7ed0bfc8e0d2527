"""Norms, activations and rotary embeddings that a model writes out by hand."""

import copy
import functools
import math
import pickle

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
import yaml
from autotune_kernels.transformer import gated
from conformance import prebuild
from helpers import served_by
from language_models import rotate_both, turned
from patch_models import net
from torch import Tensor, nn
from torch.testing import assert_close

import autotune

pytestmark = pytest.mark.filterwarnings("ignore:no op of autotune was called")
without_builds = pytest.mark.usefixtures("without_builds")
SEEDED = torch.Generator().manual_seed(0)
X, OTHER = torch.randn(2, 3, 5, lm.WIDTH, generator=SEEDED)
WORDS = torch.randint(lm.WORDS, (2, 7), generator=SEEDED)


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centred(self, x):
    mean = x.float().mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return self.weight * (x - mean) / torch.sqrt(variance + 1e-5) + self.bias


def narrowed_to_the_weight(self, x):
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + 1e-6)
    return self.weight * (x.to(self.weight.dtype) if self.weight.dtype in [torch.float16, torch.bfloat16] else x)


def by_chunks(self, x):
    first, second = x.chunk(2, dim=-1)
    return self.bias * torch.cat([-second, first], -1) + self.weight * x


def by_neighbours(self, x):
    return x * self.weight + torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2) * self.bias


def keeps_the_sum(self, x):
    total = x + x.flip(0)
    return self.norm(total) * total


def changes_its_input(self, x):
    x = x.clone()
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).detach()
    x += 1
    return x * scale


def changes_it_between(self, x):
    x = x.clone()
    share = x.sigmoid()
    x += 1
    return x * share


def uses_the_variance(self, x):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6) - variance


def returns_the_sum(self, x):
    return self.norm(total := x + x.flip(0)), total


def of(forward, **members):
    vectors = {name: nn.Parameter(torch.randn(lm.WIDTH, generator=SEEDED)) for name in ("weight", "bias")}
    return net(forward, **vectors | members)


FOUND = {
    "scale after the cast": (lm.Norm, "rms_norm"),
    "one plus the weight": (
        lambda: of(lambda s, x: (rms(x.float()) * (1.0 + s.weight.float())).type_as(x)),
        "rms_norm",
    ),
    "cast by the weight": (lambda: of(narrowed_to_the_weight), "rms_norm"),
    "divided": (lambda: of(lambda s, x: x / (1e-6 + (x * x).mean(dim=[-1], keepdim=True)).sqrt()), "rms_norm"),
    "of a product": (lambda: of(lambda s, x: rms(x * x.flip(0) * 2) * s.weight), "rms_norm"),
    "transposed": (lambda: of(lambda s, x: (rms(x.transpose(0, 1)) * s.weight).transpose(0, 1).view(-1)), "rms_norm"),
    "centred": (lambda: of(centred), "layer_norm"),
    "tanh": (lm.TanhGelu, "gelu"),
    "factored": (lambda: of(lambda s, x: 0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh())), "gelu"),
    "erf": (lambda: of(lambda s, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))), "gelu"),
    "swish": (lambda: of(lambda s, x: torch.sigmoid(x) * x), "silu"),
    "swiglu": (lm.Gated, "silu_and_mul"),
    "geglu": (lambda: lm.Gated(nn.GELU()), "gelu_and_mul"),
    "written-out gate": (lambda: lm.Gated(lm.TanhGelu()), "gelu_and_mul"),
    "partial": (
        lambda: of(lambda s, x: x.flip(0) * s.act(x), act=functools.partial(F.gelu, approximate="tanh")),
        "gelu_and_mul",
    ),
    "slices": (lambda: of(lambda s, x: x * s.weight + turned(x) * s.bias), "rotary_embedding"),
    "turned first": (
        lambda: of(lambda s, x: (turned(y := x.transpose(0, 1)) * s.bias + y * s.weight).view(-1)),
        "rotary_embedding",
    ),
    "chunks": (lambda: of(by_chunks), "rotary_embedding"),
    "neighbours": (lambda: of(by_neighbours), "rotary_embedding"),
    "add, layer": (lambda: of(lambda s, x: s.norm(x.flip(0) + x), norm=nn.LayerNorm(lm.WIDTH)), "add_layer_norm"),
    "add, kept": (lambda: of(keeps_the_sum, norm=nn.RMSNorm(lm.WIDTH)), "add_rms_norm"),
    "add, written out": (lambda: of(keeps_the_sum, norm=lm.Norm()), "add_rms_norm"),
}
LEFT_ALONE = {
    "another dimension": lambda s, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    "a sum": lambda s, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "eps outside": lambda s, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "another's variance": lambda s, x: x * torch.rsqrt(x.flip(0).pow(2).mean(-1, keepdim=True) + 1e-6),
    "a tensor for eps": lambda s, x: rms(x, s.bias.abs()),
    "in float64": lambda s, x: rms(x.double()),
    "rounded on the way": lambda s, x: x * torch.rsqrt(x.pow(2).half().mean(-1, keepdim=True) + 1e-6),
    "rounded like another": lambda s, x: x * x.sigmoid().to(s.weight.half().dtype),
    "a weight for each row": lambda s, x: rms(x) * x[..., :1],
    "another constant": lambda s, x: 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.0447 * x**3))),
    "quick gelu": lambda s, x: x * torch.sigmoid(1.702 * x),
    "one call": lambda s, x: F.gelu(x) + F.silu(x),
    "a broadcast gate": lambda s, x: F.silu(s.weight) * x,
    "turned back": lambda s, x: x * s.weight - turned(x) * s.bias,
    "an angle for each row": lambda s, x: x * x[..., :1] + turned(x) * x[..., 1:2],
    "a detached scale": changes_its_input,
    "changed between": changes_it_between,
    "a shared step": uses_the_variance,
}


@pytest.fixture
def ops_in(tmp_path):
    """The calls of each op that some work makes, with PyTorch serving them. Products and lookups do not count."""

    def run(work):
        with autotune.record(file := tmp_path / "calls.yaml"):
            result = work()
        entries = yaml.safe_load(file.read_text()) if file.exists() else None
        file.unlink(missing_ok=True)
        names = (name for name, entry in (entries or {}).items() if isinstance(entry, dict) and "workloads" in entry)
        return result, {name for name in names if name not in ("mm", "embedding") and "linear" not in name}

    return run


def with_patched(model, **options):
    return model, autotune.patch(copy.deepcopy(model), **{"fuse": True, "verbose": False} | options)


def with_gradients(model, x):
    result = model(x := x.clone().requires_grad_())
    seed = torch.linspace(-1, 1, result.numel(), device=x.device).view(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, [x, *model.parameters()], seed, materialize_grads=True)


@without_builds
@pytest.mark.quick
@pytest.mark.parametrize("name", FOUND)
def test_an_op_serves_each_spelling(name, ops_in):
    make, op = FOUND[name]
    model, patched = with_patched(make())
    with torch.no_grad():
        assert ops_in(lambda: patched(X))[1] == {op}
    assert_close(with_gradients(patched, X), with_gradients(model, X), rtol=1e-4, atol=1e-4)
    for dtype, autocast in ((torch.bfloat16, False), (torch.float32, True)):
        with torch.autocast("cpu", enabled=autocast):
            found, expected = (each.to(dtype)(X.bfloat16()) for each in (patched, model))
        assert_close(found, expected, rtol=0.05, atol=0.1)
        assert found.stride() == expected.stride()


@without_builds
@pytest.mark.quick
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_differs_is_left_alone(name, ops_in):
    model, patched = with_patched(of(LEFT_ALONE[name]))
    found, ops = ops_in(lambda: patched(X))
    assert ops == set()
    assert_close(found, model(X), rtol=0, atol=0)


@without_builds
def test_an_add_is_fused_only_on_request_and_never_if_the_sum_is_returned(ops_in):
    for forward, fuse in ((keeps_the_sum, False), (returns_the_sum, True)):
        _, patched = with_patched(of(forward, norm=lm.Norm()), fuse=fuse)
        with torch.no_grad():
            assert ops_in(functools.partial(patched, X))[1] == {"rms_norm"}


@without_builds
def test_a_sum_that_the_model_widens_is_not_rounded():
    def forward(self, x):
        total = x.float() + x.flip(0).float()
        return self.norm(total) * 0 + total

    model, patched = with_patched(of(forward, norm=lm.Norm()))
    assert_close(patched(X.bfloat16()), model(X.bfloat16()), rtol=0, atol=0)


@without_builds
def test_a_written_out_layer_norm_sums_its_gradients_in_float32():
    model, patched = with_patched(of(lambda s, x: centred(s, x).to(x.dtype)).bfloat16())
    x = torch.randn(4096, lm.WIDTH, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, expected = (torch.autograd.grad(each(x).sum(), each.bias) for each in (patched, model))
    assert_close(found, expected)


@without_builds
def test_hooks_and_new_settings_are_followed(ops_in):
    model, patched = with_patched(nn.Sequential(lm.Norm(), lm.Gated(nn.GELU())))
    patched(X)
    for each in (model, patched):
        each[0].eps, each[1].activation.approximate = 0.5, "tanh"
    assert_close(patched(X * 3), model(X * 3), rtol=1e-6, atol=1e-6)
    for each in (model, patched):
        each[1].activation.register_forward_hook(lambda _, inputs, out: out + 1)
    with torch.no_grad():
        assert_close(ops_in(lambda: patched(X))[0], model(X))


@without_builds
def test_a_whole_model_its_copies_and_its_report(ops_in, capsys):
    model, patched = with_patched(lm.LanguageModel(), verbose=True)
    assert (
        "  found: 2 rms_norm, 2 rotary_embedding, 1 silu_and_mul, 1 add_rms_norm, 1 language head"
        in capsys.readouterr().err.splitlines()
    )
    assert (repr(patched), patched.state_dict().keys()) == (repr(model), model.state_dict().keys())
    for each in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)), autotune.patch(patched)):
        with torch.no_grad():
            found, ops = ops_in(functools.partial(each, WORDS, WORDS))
        assert ops == {"rms_norm", "rotary_embedding", "silu_and_mul"}
        assert_close(found, model(WORDS, WORDS))
    torch.compiler.reset()
    assert_close(torch.compile(patched, backend="eager", fullgraph=True)(WORDS, WORDS), model(WORDS, WORDS))
    assert_close(torch.export.export(patched, (WORDS, WORDS)).module()(WORDS, WORDS), model(WORDS, WORDS))
    pairs = zip(autotune.unpatch(patched).modules(), model.modules(), strict=True)
    assert all(type(ours) is type(theirs) for ours, theirs in pairs)


@without_builds
def test_only_selects_among_them(ops_in):
    _, patched = with_patched(lm.LanguageModel(), only=lm.Gated)
    with torch.no_grad():
        assert ops_in(lambda: patched(WORDS))[1] == {"silu_and_mul"}


def in_a_module(function):
    class Helper(nn.Module):
        def forward(self, *args):
            return function(*args)

    return Helper()


@without_builds
def test_a_helper_may_be_a_module_or_be_replaced_later(ops_in, monkeypatch):
    monkeypatch.setattr(lm, "rotate_both", helper := in_a_module(lm.rotate_both))

    class Own(lm.Attention):
        @lm.decorated
        def forward(self, x):
            return sum(lm.rotate_both(x, x, OTHER[0, :1], OTHER[1, :1]))

    model, patched = with_patched(Own())
    assert ops_in(lambda: patched(X))[1] == {"rotary_embedding"}
    helper.register_forward_hook(lambda _, inputs, out: out[:1])
    assert_close(patched(X), model(X))
    monkeypatch.setattr(lm, "rotate_both", lambda *tensors: tensors[:1])
    assert_close(patched(X), X)


@without_builds
def test_layers_that_cannot_be_traced_share_no_chain_of_guards(ops_in):
    class Numbered(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index = index

        def forward(self, x):
            x = x + self.index
            return sum(rotate_both(x, x, OTHER[0, :1], OTHER[1, :1])) if x.isfinite().all() else x

    model, patched = with_patched(nn.Sequential(*map(Numbered, range(4))), fuse=False)
    for _ in range(2):
        found, ops = ops_in(lambda: patched(X))
        assert ops == {"rotary_embedding"}
        assert_close(found, model(X))
    assert len(type(patched[3]).forward.variants) == 1


@without_builds
def test_a_forward_that_asks_whether_it_is_the_outermost_stays_so():
    class Asking(nn.Module):
        def project(self, x):
            return F.linear(x, x[0])

        def forward(self, x):
            return self.project(x), type(self).forward is Asking.forward

    assert autotune.patch(Asking())(X)[1]


def test_training_and_second_derivatives_on_kernels(device, monkeypatch):
    monkeypatch.setattr(gated, "FEWEST_REMADE", 1)
    parts = lm.Norm(), lm.Gated(bias=True), of(lambda s, x: x * OTHER[0, 0].to(x) + turned(x) * OTHER[0, 1].to(x))
    model, patched = with_patched(nn.Sequential(*parts, lm.TanhGelu()).to(device))

    def derivatives(model):
        x = X.to(device).requires_grad_()
        (first,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [x, *model.parameters()], materialize_grads=True)
        return with_gradients(model, x.detach()), second

    assert prebuild(lambda: derivatives(patched), device) >= {"rms_norm", "silu_and_mul", "rotary_embedding", "gelu"}
    assert served_by(lambda: with_gradients(patched, X.to(device)))[1].keys() == {"default"}
    assert_close(derivatives(patched), derivatives(model), rtol=1e-3, atol=1e-3)


@without_builds
def test_under_autocast_a_product_gets_its_input_in_16_bits(tmp_path):
    def forward(self, x):
        return self.dense(self.norm(x)), self.other(x)

    model, patched = with_patched(net(forward, norm=(norm := lm.Norm()), other=norm, dense=nn.Linear(lm.WIDTH, 3)))
    with torch.autocast("cpu"), torch.no_grad(), autotune.record(file := tmp_path / "calls.yaml"):
        assert_close(patched(X), model(X))
    rows = yaml.safe_load(file.read_text())["rms_norm"]["workloads"]
    assert {row.get("out_dtype") for row in rows} == {"torch.bfloat16", None}  # None is the input's


@without_builds
def test_a_gated_product_is_made_again_and_not_kept(monkeypatch):
    monkeypatch.setattr(gated, "FEWEST_REMADE", X.numel())
    model, patched = with_patched(lm.Gated(bias=True))
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.add(each) or each, lambda each: each):
        patched(X)
    assert sum(each.numel() == 15 * 24 for each in saved) == 2  # the gate and the other factor
    outcomes = []
    for each in (patched, model):
        with torch.autocast("cpu"):  # the short call shares its casts of the weights with the long one
            outcomes.append(torch.autograd.grad(each(X).sum() + 50 * each(X[0, 0]).sum(), [*each.parameters()]))
    assert_close(*outcomes, rtol=0.05, atol=0.3)


def doubled_sine(x: Tensor, scale: float) -> Tensor:
    return scale * (x.sin() + x.sin())


def test_a_pattern_of_your_own(monkeypatch):
    monkeypatch.setattr("autotune.patching.declarations._patterns", [])
    calls = []

    def run(dtype, x, scale):
        calls.append((dtype, scale))
        return (x.sin() * 2 * scale).to(dtype)

    autotune.register_pattern(autotune.Pattern("doubled_sine", (doubled_sine,), run))
    model, patched = with_patched(of(lambda s, x: (torch.sin(x) + x.sin()) * 3))
    assert_close(patched(X), model(X))
    assert calls == [(torch.float32, 3)]
    with pytest.raises(autotune.DefinitionError, match="saves 'y'"):
        autotune.register_pattern(autotune.Pattern("misspelt", (doubled_sine,), run, saves=("y",)))
    with pytest.raises(autotune.DefinitionError, match="must be a tuple of one or more functions"):
        autotune.register_pattern(autotune.Pattern("none", (), run))
