"""Layers that are written in the ways that libraries of models write theirs."""

import math

import torch
import torch.nn.functional as F
from torch import _assert, nn


class NormAndActivation(nn.BatchNorm2d):
    """A subclass that calls `F.batch_norm` itself, and holds its activation."""

    def __init__(self, channels=4, activation=nn.ReLU, **options):
        super().__init__(channels, **options)
        self.drop, self.act = nn.Identity(), activation()

    def forward(self, x):
        _assert(x.ndim == 4, f"an image has 4 dimensions, not {x.ndim}")
        rate = 0.0 if self.momentum is None else self.momentum
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                rate = 1.0 / float(self.num_batches_tracked)
        from_batch = self.training or self.running_mean is None
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, from_batch, rate, self.eps)
        return self.act(self.drop(x))


class Residual(nn.Module):
    """Its add and its activation follow an `F.batch_norm` that is two modules down."""

    def __init__(self):
        super().__init__()
        self.body, self.shortcut = (
            nn.Sequential(nn.Conv2d(4, 4, 1), NormAndActivation(activation=nn.Identity)) for _ in range(2)
        )
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.act(self.body(x) + self.shortcut(x))


class Transposed(nn.Module):
    """A linear layer that keeps its weight the other way round."""

    def __init__(self, inputs=6, outputs=3):
        super().__init__()
        self.outputs = outputs
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        shape = x.size()[:-1] + (self.outputs,)  # noqa: RUF005
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(shape)


def _padding(size, stride, kernel):
    if isinstance(size, torch.Tensor):
        raise TypeError("a size is a number")
    return max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)


def same_convolution(x, weight, bias, stride):
    height, width = x.shape[-2:]
    pad = (0, _padding(width, stride[1], weight.size(3)), 0, _padding(height, stride[0], weight.size(2)))
    return nn.functional.conv2d(F.pad(x, pad), weight, bias, stride)


class SameConvolution(nn.Conv2d):
    def forward(self, x):
        return same_convolution(x, self.weight, self.bias, self.stride)


class ScaledEmbedding(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().clamp(max=2).long()) * 3


class Config:
    """Has a lookup of its own, for the old names of its attributes."""

    def __init__(self, **settings):
        vars(self).update(settings)

    def __getattribute__(self, name):
        return super().__getattribute__({"tf_padding": "pads"}.get(name, name))


class Scaling:
    def __init__(self):
        self.scales = {}

    @property
    def gain(self):
        return self.scales.get("out", 1) * 2


def _padded(x, convolution):
    height, stride = int(x.shape[-2]), convolution.stride[0]
    rows = max(convolution.kernel_size[0] - (stride if height % stride == 0 else height % stride), 0)
    return F.pad(x, (0, 0, rows // 2, rows - rows // 2), "constant", 0.0)


class Configured(nn.Module):
    """Reads a config, and branches on the size of its input."""

    def __init__(self):
        super().__init__()
        self.config = Config(pads=True)
        self.scaling = Scaling()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU()

    def forward(self, x):
        if self.config.tf_padding:
            x = _padded(x, self.conv)
        x = self.conv(x)
        if self.norm is not None:
            x = self.norm(x)
        return self.act(x) * self.scaling.gain


class Untraceable(nn.Module):
    """Calls `F.linear` three times: itself, in a method and in a helper."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.randn(6, 6)), 0

    def project(self, x):
        return F.linear(x, self.weight) if x.any() else x

    def forward(self, x):
        self.calls += 1
        with torch.enable_grad():
            return _project(self.project(torch.nn.functional.linear(x, weight=self.weight)), self.weight) * self.calls


def _project(x, weight):
    return F.linear(x, weight)
