"""Forwards that call `F.batch_norm`, `F.linear` and their like themselves."""

import copy
import pickle

import pytest
import styled_models as styled
import torch
import torch.nn.functional as F
from helpers import served_by
from patch_models import SHAPE, check_same, net, with_patched
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import autotune

pytestmark = pytest.mark.quick
without_builds = pytest.mark.usefixtures("without_builds")
X = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
COUNT = 0

# Each with the calls of ops that it makes, and those of them that are fused.
MODELS = {
    "norm": (styled.NormAndActivation, 1, {"relu": 1}),
    "silu": (lambda: styled.NormAndActivation(activation=nn.SiLU), 1, {"silu": 1}),
    "average": (lambda: styled.NormAndActivation(momentum=None), 1, {"relu": 1}),
    "bare norm": (lambda: styled.NormAndActivation(affine=False, track_running_stats=False), 1, {"relu": 1}),
    "residual": (styled.Residual, 4, {"add": 1}),
    "addmm": (styled.Transposed, 1, {}),
    "convolution": (lambda: styled.SameConvolution(4, 4, 3, stride=2), 1, {}),
    "embedding": (lambda: styled.ScaledEmbedding(3, 2), 1, {}),
    "config": (styled.Configured, 2, {"relu": 1}),
    "untraceable": (styled.Untraceable, 3, {}),
}


def op_calls(model, patched, *args):
    """Also compares the two."""
    return sum(served_by(lambda: check_same(model, patched, *args))[1].values())


def gradients(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()], materialize_grads=True)


@without_builds
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_ops_serve_a_forward_and_its_copies(name, fuse):
    make, calls, fused = MODELS[name]
    model, patched = with_patched(make(), fuse)
    for duplicate in (lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        patched = duplicate(patched)
        for training in (True, False):
            found = served_by(lambda: check_same(model.train(training), patched.train(training)))  # noqa: B023
            assert found == (fused if fuse else {}, {"torch": calls})
        assert_close(gradients(patched, X), gradients(model, X))
    assert (repr(patched), vars(patched).keys()) == (repr(model), vars(model).keys())


@pytest.mark.parametrize("fuse", [False, True])
def test_training_on_kernels(device, fuse):
    model, patched = with_patched(styled.NormAndActivation().to(device), fuse)
    found, served = served_by(lambda: gradients(patched, X.to(device)))
    assert served == {"default": 2}
    assert_close(found, gradients(model, X.to(device)), rtol=1e-3, atol=1e-3)
    assert_close(patched.state_dict(), model.state_dict())


@without_builds
def test_the_report_counts_them_as_layers(capsys):
    model = nn.Sequential(styled.Residual(), styled.NormAndActivation(), styled.Untraceable(), styled.Transposed())
    autotune.patch(model, fuse=True)
    assert capsys.readouterr().err.splitlines() == [
        "autotune.patch: 7 of 7 layers swapped, 2 fused (1 with add + relu, 1 with relu)",
        "  not fused: 0.shortcut.1: the add after it is fused into another layer",
    ]
    assert isinstance(model[1], autotune.nn.BatchNorm2d)


@without_builds
def test_only_holds_inside_a_fused_parent_and_a_later_patch_adds_to_it():
    model = net(lambda self, x: self.dense(self.relu(self.bn(x))), dense=styled.Transposed())
    model, patched = with_patched(model, only=nn.BatchNorm2d)
    assert op_calls(model, patched) == 1
    autotune.patch(patched, only=styled.Transposed)
    assert served_by(lambda: check_same(model, patched)) == ({"relu": 1}, {"torch": 2})


@without_builds
def test_a_name_alone_is_not_taken_for_the_function():
    model = net(lambda self, x: F.relu(self.linear(x)), linear=nn.Tanh())
    assert type(with_patched(model, fuse=False)[1]) is type(model)


class Dense(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tanh(), self.bias)


class Overriding(nn.Conv2d):
    def _conv_forward(self, input, weight, bias: torch.Tensor | None):
        return F.conv2d(input, weight * 2, bias)


def by_closure(function):
    return lambda self, x: function(x, self.weight) if x.any() else x


@without_builds
@pytest.mark.parametrize(
    "make",
    [
        lambda: net(lambda self, x: self.function(x, self.weight), function=F.linear, weight=torch.ones(6, 6)),
        lambda: net(by_closure(F.linear), weight=torch.ones(6, 6)),
        lambda: net(torch.no_grad()(lambda self, x: F.linear(x, self.weight)), weight=torch.ones(6, 6)),
        lambda: net(lambda self, x: F.linear(self.own(x), x[0, 0]), own=net(lambda self, x: x if x.any() else -x)),
        lambda: Overriding(4, 4, 1),
    ],
    ids=["attribute", "closure", "decorated", "after an untraceable child", "method of a layer"],
)
def test_other_ways_to_the_function(make):
    assert op_calls(*with_patched(make(), fuse=False)) == 1


def counts_in_a_global(self, x):
    global COUNT
    COUNT += 1
    return F.linear(x, x[0, 0])


def reads_a_global_that_a_child_changes(self, x):
    self.child(x)
    return F.linear(x, x[0, 0]) * COUNT


@without_builds
@pytest.mark.parametrize(
    ("forward", "calls"),
    [
        (lambda self, x: F.linear(x, x[0, 0]) * (self.function == F.linear) * (F.linear in {self.function}), 1),
        (lambda self, x: F.linear(x, x[0, 0]) * (self.function is F.linear), 0),
        (counts_in_a_global, 0),
        (lambda self, x: F.linear(x, x[0, 0]) * len((lambda: x).__globals__), 0),
        (reads_a_global_that_a_child_changes, 1),
    ],
)
def test_a_forward_cannot_tell_that_it_runs_on_ops(forward, calls, monkeypatch):
    outcomes = []
    for each in with_patched(net(forward, function=F.linear, child=net(counts_in_a_global))):
        monkeypatch.setitem(globals(), "COUNT", 0)
        outcomes.append((*served_by(lambda: each(X)), COUNT))  # noqa: B023
    (expected, _, count), (found, served, our_count) = outcomes
    assert_close(found, expected)
    assert (our_count, served.get("torch", 0)) == (count, calls)


@without_builds
def test_pytorch_gets_the_calls_that_an_op_refuses():
    def forward(self, x):
        return F.batch_norm(x, None, None, self.weight, training=True).relu()

    model, patched = with_patched(net(forward, weight=torch.randn(4, 1, 1)))
    assert_close(served_by(lambda: patched(X)), (model(X), {"torch": 1}))
    with pytest.raises(RuntimeError, match="weight should contain 3 elements not 4") as raised:
        patched(X[:, :3])
    assert not isinstance(raised.value, autotune.AutotuneError)
    with autotune.configure(allow_torch=False, on_miss="default"), pytest.raises(autotune.ArgumentError):
        patched(X)


@without_builds
def test_an_assertion_keeps_its_message():
    model, patched = with_patched(styled.NormAndActivation())
    with pytest.raises(AssertionError, match=r"^an image has 4 dimensions, not 3$"):
        patched(X[0])
    assert check_same(model, patched) == {"relu": 1}


@without_builds
@pytest.mark.parametrize("share", ["running_mean", "weight"])
def test_two_calls_that_share_state_keep_their_order(share):
    model, patched = with_patched(styled.Residual())
    assert check_same(model, patched) == {"add": 1}
    for each in (model, patched):
        setattr(each.shortcut[1], share, getattr(each.body[1], share))
    assert check_same(model, patched) == {"add": 1}  # which is now the later call


@without_builds
def test_a_hook_on_the_activation_still_runs():
    model, patched = with_patched(styled.NormAndActivation())
    for each in (model, patched):
        each.act.register_forward_hook(lambda _, inputs, out: inputs[0] + out)
    assert served_by(lambda: check_same(model, patched)) == ({}, {"torch": 1})


@without_builds
def test_like_modules_share_a_class_so_that_compiled_code_serves_them_all():
    model = autotune.patch(nn.Sequential(styled.Transposed(6, 6), styled.Transposed(6, 6), styled.Transposed()))
    assert type(model[0]) is type(model[1]) is not styled.Transposed


@without_builds
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, X),
        lambda model: torch.export.export(model, (X,)).module(),
    ],
    ids=["script", "trace", "export"],
)
def test_tracers_get_pytorchs_functions(convert):
    model, patched = with_patched(nn.Sequential(Dense(6, 2), Overriding(4, 4, 1)))
    program = convert(patched)
    assert_close(served_by(lambda: program(X)), (model(X), {}))


@without_builds
@pytest.mark.parametrize("name", ["addmm", "untraceable"])
def test_a_mode_gets_pytorchs_functions(name):
    counts = []
    for each in with_patched(MODELS[name][0]()):
        with autotune.configure(allow_torch=False, on_miss="error"), FlopCounterMode(display=False) as counter:
            each(X)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@without_builds
@pytest.mark.parametrize("dynamic", [False, True])
def test_they_compile_as_one_graph(dynamic):
    layers = styled.Residual(), styled.Configured(), styled.SameConvolution(4, 4, 1), styled.Transposed(2, 2)
    model, patched = with_patched(nn.Sequential(*layers, styled.ScaledEmbedding(3, 2)))
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True, dynamic=dynamic)
    assert_close(compiled(X), model(X))
    assert_close(patched.state_dict(), model.state_dict())


@without_builds
def test_an_untraceable_forward_compiles_with_its_graph_breaks():
    model, patched = with_patched(nn.Sequential(styled.Untraceable(), styled.Residual()))
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager")
    for each in (compiled, patched, compiled):
        assert_close(each(X), model(X), rtol=1e-3, atol=1e-3)
