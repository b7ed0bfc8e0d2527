"""What is fused. PyTorch serves these calls, since only the structure is under test."""

import math

import pytest
import torch
import torch.nn.functional as F
from patch_models import SHAPE, Bottleneck, ResNet, check_same, net, with_patched
from torch import nn, relu

import autotune

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_builds")]


def statements(self, x):
    out = self.bn(x)
    out.add_(x)
    self.relu_(out)
    return out


def into_a_new_tensor(self, x):
    shortcut = self.conv(x)
    shortcut += self.bn(x)
    return F.relu(shortcut, True)


def activate(value):
    return relu(value)


def shapes_and_containers(self, x):
    batch, channels, _, _ = x.shape
    doubled = batch
    doubled += batch
    out = self.relu(self.bn(x))[..., :3] * math.sqrt(2)
    out[:, 0] = torch.randn(3)
    return {"out": out.reshape(doubled, channels, -1), "parts": [out.view(batch, -1), (x,)]}


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.relu(self.bn(x)),
        lambda self, x: self.relu_(self.bn(input=x)),
        lambda self, x: F.relu(self.bn(x), inplace=True),
        lambda self, x: nn.functional.relu(self.bn(x)),
        lambda self, x: torch.relu(input=self.bn(x)),
        lambda self, x: torch.relu_(self.bn(x)),
        lambda self, x: F.relu_(self.bn(x)),
        lambda self, x: self.bn(x).relu(),
        lambda self, x: self.bn(x).relu_(),
        lambda self, x: activate(self.bn(x)),
        lambda self, x: self.function(self.nothing(self.bn(x))),
        shapes_and_containers,
    ],
)
def test_spellings_of_relu(forward):
    assert check_same(*with_patched(net(forward, function=F.relu, nothing=nn.Identity()))) == {"relu": 1}


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.relu(self.bn(x) + x),
        lambda self, x: self.relu(x + self.bn(x)),
        lambda self, x: torch.add(self.bn(x), other=x, alpha=1).relu(),
        lambda self, x: self.bn(x).add(x).relu_(),
        lambda self, x: self.bn(x).add_(x).relu_(),
        lambda self, x: self.relu(self.bn(x) + self.bn2(self.conv(x))),
        lambda self, x: self.relu(self.bn(x) + self.bn(self.conv(x))),  # the later call is the one to fuse
        statements,
        into_a_new_tensor,
    ],
)
def test_spellings_of_add(forward):
    assert check_same(*with_patched(net(forward))) == {"add": 1}


def test_resnet_50(capsys):
    model, patched = with_patched(ResNet((3, 4, 6, 3)), fuse=False)
    assert autotune.patch(patched, fuse=True) is patched
    assert check_same(model.eval(), patched.eval()) == {"relu": 33, "add": 16}
    summary, left = capsys.readouterr().err.splitlines()
    assert summary == "autotune.patch: 107 of 107 layers swapped, 49 fused (33 with relu, 16 with add + relu)"
    assert left.startswith("  not fused: layers.0.0.downsample.1, layers.1.0.downsample.1,")


def test_sequential_and_its_slices():
    model, patched = with_patched(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU(True)))
    assert check_same(model, patched) == {"relu": 2}
    assert check_same(model[:3], patched[:3]) == {"relu": 1}
    assert check_same(model.insert(1, nn.Tanh()), patched.insert(1, nn.Tanh())) == {"relu": 1}


def test_a_pattern_that_spans_modules():
    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))

    model = net(forward, body=nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), shortcut=nn.Sequential())
    assert check_same(*with_patched(model)) == {"add": 1}


def test_loops_over_containers():
    def forward(self, x):
        for index, (scale, norm) in enumerate(zip(self.scales, self.norms[1:], strict=True)):
            x = self.activations["first" if index == 0 else "rest"](norm(x)) * scale
        return x

    norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(4))
    activations = nn.ModuleDict({"first": nn.Tanh(), "rest": nn.ReLU()})
    model, patched = with_patched(net(forward, norms=norms, scales=[1, 2, 3], activations=activations))
    assert check_same(model, patched) == {"relu": 2}
    model.scales[2] = patched.scales[2] = 5
    assert check_same(model, patched) == {"relu": 2}


def test_super_and_properties():
    class Scaled(Bottleneck):
        @property
        def scale(self):
            return 2 if hasattr(self, "large") and isinstance(self.relu, nn.ReLU) else 1

        def forward(self, x):
            return super().forward(x) * self.scale

    model, patched = with_patched(Scaled())
    assert check_same(model, patched) == {"relu": 2, "add": 1}
    model.large = patched.large = True
    assert check_same(model, patched) == {"relu": 2, "add": 1}


def test_lists_of_features_as_in_densenet():
    def layer(self, features):
        features = [features] if isinstance(features, torch.Tensor) or torch.jit.is_scripting() else features
        return self.relu_(self.bn(sum(features)))

    def block(self, x):
        features = [self.first(x)]
        features.append(self.second(features))
        return torch.cat(features, 1)

    model, patched = with_patched(net(block, first=net(layer), second=net(layer)))
    assert check_same(model, patched) == {"relu": 2}


def test_a_forward_with_no_source():
    assert check_same(*with_patched(net(eval("lambda self, x: F.relu(self.bn(x))", {"F": F})))) == {"relu": 1}


def test_children_and_parents_of_an_untraceable_module(capsys):
    def gated(self, x):
        return self.relu(self.bn(self.block(x))) if x.sum() != 0 else x

    def outer(self, x):
        return F.dropout(self.relu(self.bn(self.gated(x))), 0.5, self.training)

    model, patched = with_patched(net(outer, bn2=None, gated=net(gated, bn2=None, block=Bottleneck())), fuse=False)
    autotune.patch(patched, fuse=True)
    assert check_same(model, patched) == {"relu": 3, "add": 1}
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  not fused: gated.bn: the module that holds it was not traced",
        "  not traced: gated: its control flow depends on a tensor",
    ]


@pytest.mark.parametrize(
    "residual", [2.0, torch.ones(4, 1, 1), torch.ones(3, *SHAPE), torch.ones(SHAPE, dtype=torch.float64)]
)
def test_a_residual_that_the_kernel_cannot_take(residual):
    model, patched = with_patched(net(lambda self, x, residual: self.relu(self.bn(x) + residual)))
    x = torch.randn(SHAPE)
    assert check_same(model, patched, x, residual) == {}
    assert check_same(model, patched, x, residual=x + 1) == {"add": 1}


def test_the_result_keeps_the_layout_of_the_first_operand():
    model, patched = with_patched(net(lambda self, x, residual: self.relu(residual + self.bn(x))))
    x, residual = torch.randn(SHAPE), torch.randn(SHAPE).to(memory_format=torch.channels_last)
    assert patched(x, residual).stride() == model(x, residual).stride()
