import copy
import inspect
import pickle

import pytest
import styled_models as styled
import torch
from helpers import served_by
from patch_models import Initialised, ResNet, check_same, with_patched
from torch import nn
from torch.nn.utils import parametrize

import autotune

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_builds")]


def classes(model):
    """By identity, since a patched class equals the original."""
    return [id(type(module)) for module in model.modules()]


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"])
def test_every_module_gets_its_class_back(duplicate):
    layers = Initialised(4), styled.Residual(), styled.Untraceable(), nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model, patched = with_patched(nn.Sequential(*layers, ResNet((1,))), fuse=False)
    patched = duplicate(autotune.patch(patched, fuse=True, verbose=False))
    objects = [*patched.modules(), *patched.parameters()]
    assert autotune.unpatch(autotune.unpatch(patched)) is patched
    assert classes(patched) == classes(model)
    assert list(map(id, objects)) == list(map(id, [*patched.modules(), *patched.parameters()]))
    assert served_by(lambda: check_same(model, patched)) == ({}, {})
    assert b"autotune" not in pickle.dumps(patched)
    assert check_same(model, autotune.patch(patched, fuse=True, verbose=False)) == {"relu": 4, "add": 2}


def test_a_part_is_unpatched_inside_a_fused_parent():
    model, patched = with_patched(ResNet())
    autotune.unpatch(patched.layers)
    assert served_by(lambda: check_same(model, patched)) == ({"relu": 1}, {"torch": 3})


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("make", [lambda: nn.Linear(6, 2), styled.Transposed])
def test_a_parametrization_stays(make, before):
    layer = make()
    kind, x = type(layer), torch.randn(2, 6)
    steps = [lambda: parametrize.register_parametrization(layer, "weight", nn.Tanh()), lambda: autotune.patch(layer)]
    for step in steps if before else reversed(steps):
        step()
    expected = layer(x)
    torch.testing.assert_close(served_by(lambda: autotune.unpatch(layer)(x)), (expected, {}))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is kind


def test_layers_that_were_built_from_our_classes_stay():
    class Own(autotune.nn.Linear):
        pass

    model = nn.Sequential(autotune.nn.BatchNorm2d(4), nn.ReLU(), Own(6, 2), nn.Linear(2, 2))
    assert inspect.signature(autotune.nn.Linear) == inspect.signature(nn.Linear)
    before = classes(model)
    assert classes(autotune.unpatch(autotune.patch(model, fuse=True, verbose=False))) == before


def test_a_compiled_model_follows():
    model, patched = with_patched(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    graphs = []
    compiled = torch.compile(patched, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    x = torch.randn(2, 4, 6, 6)
    compiled(x)
    autotune.unpatch(compiled)
    torch.testing.assert_close(served_by(lambda: compiled(x)), (model(x), {}))


def test_it_needs_a_module():
    with pytest.raises(autotune.ArgumentError, match=r"unpatch needs a torch\.nn\.Module, not list"):
        autotune.unpatch([nn.Linear(2, 2)])
