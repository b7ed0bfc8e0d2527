"""Models for the tests of `autotune.patch`, in a module that a new process can unpickle them from."""

import copy
from collections import Counter
from unittest import mock

import torch
from autotune_kernels.batch_norm import layers
from torch import nn

import autotune

# Every batch norm here sees this shape, since each further one would cost a build.
SHAPE = (2, 4, 6, 6)


class Initialised(nn.BatchNorm2d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 2)


class Bottleneck(nn.Module):
    """Has the forward of torchvision's."""

    def __init__(self, downsample=None):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv3, self.bn3 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        identity = x
        out = self.conv1(x)
        out = self.bn1(out)
        out = self.relu(out)
        out = self.conv2(out)
        out = self.bn2(out)
        out = self.relu(out)
        out = self.conv3(out)
        out = self.bn3(out)
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        out = self.relu(out)
        return out


class ResNet(nn.Module):
    """By default it has 8 batch norms: 5 before a ReLU, 2 before an add and a ReLU, and 1 in a downsample."""

    def __init__(self, depths=(2,)):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)
        self.layers = nn.Sequential(*map(self.make_layer, depths))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(4, 3)

    def make_layer(self, depth):
        downsample = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        return nn.Sequential(Bottleneck(downsample), *(Bottleneck() for _ in range(depth - 1)))

    def _forward_impl(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.avgpool(self.layers(x))
        return self.fc(torch.flatten(x, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._forward_impl(x)


def net(forward, **attributes):
    """A module with this forward, some common layers and these attributes."""
    module = type("Net", (nn.Module,), {"forward": forward})()
    layers = {"conv": nn.Conv2d(4, 4, 1), "bn": nn.BatchNorm2d(4), "bn2": nn.BatchNorm2d(4)}
    for name, value in (layers | {"relu": nn.ReLU(), "relu_": nn.ReLU(inplace=True)} | attributes).items():
        setattr(module, name, value)
    return module


def with_patched(model, fuse=True, **options):
    """The model, with weights that are not all alike, and a patched copy."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias)
    return model, autotune.patch(copy.deepcopy(model), fuse=fuse, verbose=False, **options)


def fused_calls(call):
    """What a call returns, and how often it ran each fusion."""
    with (
        mock.patch.object(layers.batch_norm_relu, "nowait", wraps=layers.batch_norm_relu.nowait) as op,
        mock.patch.object(layers.batch_norm_activation, "nowait", wraps=layers.batch_norm_activation.nowait) as other,
    ):
        result = call()
    names = ["relu" if each.args[-1] is None else "add" for each in op.call_args_list]
    names += [("" if each.args[-1] is None else "add + ") + each.args[-2] for each in other.call_args_list]
    return result, dict(Counter(names))


def check_same(model, patched, *args, **kwargs):
    """Compares results, changes to the arguments and state after one call of each. Gives the fusions that ran."""
    outcomes = []
    for each in (model, patched):
        own_args, own_kwargs = copy.deepcopy((args or (torch.randn(SHAPE, generator=torch.manual_seed(1)),), kwargs))
        torch.manual_seed(2)
        result, calls = fused_calls(lambda: each(*own_args, **own_kwargs))  # noqa: B023
        outcomes.append((result, own_args, own_kwargs, each.state_dict()))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)
    return calls
