"""The activations other than ReLU that are fused after a batch norm. PyTorch serves these calls."""

import pytest
import torch
import torch.nn.functional as F
from patch_models import SHAPE, check_same, net, with_patched
from torch import nn

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_builds")]

SPELLINGS = {
    "relu6": [
        nn.ReLU6(),
        nn.ReLU6(inplace=True),
        nn.Hardtanh(0, 6),
        lambda x: F.relu6(x, True),
        lambda x: F.hardtanh(x, 0.0, 6.0, True),
        lambda x: F.hardtanh(x, max_val=6, min_val=0),
        lambda x: F.hardtanh_(x, 0, 6),
    ],
    "clamp6": [lambda x: x.clamp(0, 6), lambda x: torch.clamp_(x, min=0, max=6), lambda x: torch.clip(x, 0, max=6.0)],
    "silu": [
        nn.SiLU(),
        nn.SiLU(inplace=True),
        F.silu,
        lambda x: x * torch.sigmoid(x),
        lambda x: x.sigmoid().mul_(x),
        lambda x: x.mul(F.sigmoid(x)),
        lambda x: x.mul_(x.sigmoid()),
    ],
    "hardswish": [nn.Hardswish(), lambda x: F.hardswish(x, inplace=True), lambda x: x * F.hardsigmoid(x)],
    "gelu": [nn.GELU(), F.gelu, lambda x: F.gelu(x, approximate="none")],
    "gelu_tanh": [nn.GELU("tanh"), lambda x: F.gelu(x, approximate="tanh")],
}


def wide(forward, **attributes):
    """Its results reach past 6 and -3."""
    model, patched = with_patched(net(forward, **attributes))
    for each in (model, patched):
        each.bn.weight.data.mul_(5)
    return model, patched


@pytest.mark.parametrize(("name", "act"), [(name, each) for name in SPELLINGS for each in SPELLINGS[name]])
def test_spellings(name, act):
    assert check_same(*wide(lambda self, x: self.act(self.bn(x)), act=act)) == {name: 1}
    model, patched = wide(lambda self, x, residual: self.act(self.bn(x) + residual), act=act)
    x = torch.randn(SHAPE)
    assert check_same(model, patched, x, x + 1) == {f"add + {name}": 1}
    assert check_same(model, patched, x, x[:1]) == {}  # the kernel does not broadcast


def gate_used_twice(x):
    gate = x.sigmoid()
    return x * gate + gate


@pytest.mark.parametrize(
    "act",
    [
        nn.Hardtanh(),
        nn.Hardtanh(0, 5),
        F.hardtanh,
        lambda x: F.hardtanh(x, 0),
        lambda x: x.clamp(0),
        lambda x: x.clamp(max=6),
        lambda x: x.clamp(6, 0),
        lambda x: x.clamp(0, x.shape[-1]),
        torch.sigmoid,
        lambda x: x.sigmoid() * 2,
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x * x.sigmoid() + x,
        lambda x: x * F.hardsigmoid(x, inplace=True),
        gate_used_twice,
    ],
)
def test_what_only_looks_like_one(act):
    assert check_same(*wide(lambda self, x: self.act(self.bn(x)), act=act)) == {}


def test_a_gate_that_is_a_layer():
    def forward(self, x, residual):
        x = self.bn(x) + residual
        return self.gate(x) * x

    model, patched = wide(forward, gate=nn.Sigmoid())
    x = torch.randn(SHAPE)
    assert check_same(model, patched, x, x + 1) == {"add + silu": 1}
    assert check_same(model, patched, x, 2.0) == {}


@pytest.mark.parametrize(("act", "option", "value"), [(nn.ReLU6(), "max_val", 2), (nn.GELU(), "approximate", "tanh")])
def test_an_option_that_changes_later(act, option, value):
    model, patched = wide(lambda self, x: self.act(self.bn(x)), act=act)
    (before,) = check_same(model, patched)
    for each in (model, patched):
        setattr(each.act, option, value)
    assert before not in check_same(model, patched)
