"""What a model's code does around its calls: to lists, to its own class, and to PyTorch's. Patching changes none."""

import copy
import functools
import gc
import operator
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from patch_models import SHAPE, Bottleneck, check_same, net, with_patched
from torch import nn
from torch.func import stack_module_state

import autotune

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_builds")]
X = torch.randn(SHAPE, generator=torch.manual_seed(0))


def fused(model):
    return autotune.patch(model, fuse=True, verbose=False)


def project(x):
    return F.linear(x, x[0, 0])


@pytest.mark.parametrize("holder", ["attribute", "nonlocal"])
def test_what_a_hook_stores_is_read_after_the_hook(holder):
    latest = None

    def in_attribute(self, x):
        features, out = self.features, self.relu(self.bn(x))
        self.conv(out)
        return out + sum(features)

    def in_nonlocal(self, x):
        out = self.relu(self.bn(x))
        self.conv(out)
        return out + latest

    def store(owner, feature):
        nonlocal latest
        owner.features[:] = [latest := feature]

    model, patched = with_patched(net(in_attribute if holder == "attribute" else in_nonlocal, features=[]))
    for each in (model, patched):
        each.conv.register_forward_hook(lambda _, __, out, owner=each: store(owner, out))
    results = [[each(x) for x in (X, X.square())] for each in (model, patched)]
    torch.testing.assert_close(*results)


def test_a_returned_list_is_the_modules_own():
    model = fused(net(lambda self, x: (self.relu(self.bn(x)), {"log": self.log}), log=[]))
    assert model(X)[1]["log"] is model.log


def test_a_residual_that_is_overwritten_later_is_not_saved():
    def accumulates(self, x):
        total = x * 2
        total += F.silu(self.bn(x) + total)
        return total

    assert check_same(*with_patched(net(accumulates))) == {}


def test_tracing_keeps_no_activation_alive():
    model, x = fused(net(lambda self, x, unused=None: self.relu(self.bn(x)))), X.clone()
    reference = weakref.ref(x)
    gc.disable()
    try:
        with torch.no_grad():
            model(x, unused=1)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_registry_of_classes_hears_of_none():
    heard = []

    class Announcing(nn.Module):
        def __init_subclass__(cls):
            heard.append(cls)

    class Noting(type):
        def __init__(cls, *arguments):
            heard.append(cls)

    first, second = (
        make("Net", (base,), {"forward": lambda self, x: project(x)})
        for make, base in [(type, Announcing), (Noting, nn.Module)]
    )
    assert type(fused(first())) is not first
    torch.testing.assert_close(fused(second())(X), project(X))
    assert list(map(id, heard)) == [id(first), id(second)]


def test_writes_to_a_class_or_a_helper_reach_it(monkeypatch):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            project.calls += 1
            self.function = F.linear
            return project(x)

    monkeypatch.setattr(project, "calls", 0, raising=False)
    (model := fused(Counting()))(X)
    assert (type(model) is Counting, Counting.calls, project.calls) == (False, 1, 1)
    assert pickle.loads(pickle.dumps(model.function)) is F.linear


@pytest.mark.parametrize("spelling", ["type", "attribute"])
def test_super_of_the_modules_own_type(spelling):
    class ByType(nn.Identity):
        def forward(self, x):
            return project(super(type(self), self).forward(x))

    class ByAttribute(nn.Identity):
        def forward(self, x):
            return project(super(self.__class__, self).forward(x))

    check_same(*with_patched(ByType() if spelling == "type" else ByAttribute()))


def test_a_dropout_is_left_out_only_while_it_drops_nothing():
    def forward(self, x):
        self.drop(x).mul_(2)  # an idle dropout gives the tensor itself
        return self.relu(self.drop(self.bn(x)))

    pair = with_patched(net(forward, drop=nn.Dropout(0.0)))
    scheduled = [(step / 40, training) for step in range(1, 21) for training in (True, False)]
    for rate, training in [(0.0, True), *scheduled, (0, True)]:
        for each in pair:
            each.drop.p, each.drop.training = rate, training
        assert check_same(*pair) == ({} if rate and training else {"relu": 1})
    pair[1].drop.p, pair[1].drop.training = 2, False
    with pytest.raises(ValueError, match="between 0 and 1"):
        pair[1](X)


def test_a_part_that_refers_to_its_owner_is_copied():
    model = net(lambda self, x: self.conv(F.dropout(self.relu(self.bn(x)), 0.0, self.training)))
    model.conv.owners = [model]
    (owner,) = copy.deepcopy(fused(model).conv).owners
    assert check_same(model, owner) == {"relu": 1}


def test_a_subclass_gets_a_forward_of_its_own_later():
    model = net(lambda self, x: self.relu(self.bn(x)))
    kind = model.__class__ = type("Child", (type(model),), {})
    assert check_same(model, patched := with_patched(model)[1]) == {"relu": 1}
    kind.forward = lambda self, x: -x
    assert torch.equal(patched(X), -X)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(
    "place",
    [
        "nn.Linear.forward",
        "nn.Conv2d.forward",
        "nn.Conv2d._conv_forward",
        "nn.BatchNorm2d.forward",
        "nn.Embedding.forward",
        "nn.functional.relu",
        "nn.functional.batch_norm",
        "nn.Module._call_impl",
        "nn.ReLU.__call__",
    ],
)
def test_code_that_takes_the_place_of_pytorchs_runs(place, is_early, monkeypatch):
    model = nn.Sequential(nn.Embedding(3, 6), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Linear(6, 6))
    patched, ids = copy.deepcopy(model), torch.randint(3, SHAPE[:-1], generator=torch.manual_seed(0))
    if not is_early:
        assert check_same(model, fused(patched), ids) == {"relu": 1}
    theirs = operator.attrgetter(place)(torch)
    monkeypatch.setattr(f"torch.{place}", functools.wraps(theirs)(lambda *args, **kwargs: theirs(*args, **kwargs) ** 2))
    check_same(model, fused(patched) if is_early else patched, ids)


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [("conv", "_conv_forward", lambda x, weight, bias: -x), ("conv", "bias", None), ("bn", "weight", torch.ones(4))],
)
def test_an_instances_own_attribute_comes_first(layer, name, value):
    models = with_patched(net(lambda self, x: self.relu(self.bn(self.conv(x).tanh()))))
    for each in models:
        vars(getattr(each, layer))[name] = value
    assert check_same(*models) == {"relu": 1}


def test_models_that_were_patched_apart_are_stacked():
    parameters, _ = stack_module_state([fused(Bottleneck()), fused(Bottleneck()), Bottleneck()])
    assert parameters["bn1.weight"].shape == (3, 4)
