"""The whole job on a small CNN: patch, record, tune, and train on the winners."""

import copy

import torch
from helpers import served_by, tune
from torch import nn
from torch.testing import assert_close

import autotune


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.norm(self.conv(x)) + x).relu().mean((2, 3)))


def loss_of(model, images, labels):
    with torch.autocast(images.device.type, torch.bfloat16):  # which leaves float64 alone
        return nn.functional.cross_entropy(model(images), labels)


def gradients(model, *batch):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss_of(model, *batch), [*model.parameters()])])


def train(model, *batch):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(loss_of(model, *batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def test_a_recorded_and_tuned_model_trains_like_the_unpatched_one(device, tmp_path, cache):
    plain = Net().to(device, memory_format=torch.channels_last)
    images = torch.randn(16, 3, 12, 12, device=device).to(memory_format=torch.channels_last)
    labels = torch.randint(4, (16,), device=device)
    patched = autotune.patch(copy.deepcopy(plain), fuse=True, only=nn.BatchNorm2d, verbose=False)
    with autotune.record(tmp_path / "model.yaml"):
        loss_of(copy.deepcopy(patched), images, labels).backward()
    assert not cache.exists()
    results = tune(tmp_path / "model.yaml", device=device, trials=2)
    assert sorted((each.op, each.status) for each in results) == [
        ("batch_norm_backward", "tuned"),  # what a compiled graph calls for the norm with a residual
        *[("batch_norm_relu", "tuned")] * 2,
        *[("batch_norm_relu_backward", "tuned")] * 2,
    ]

    exact = gradients(copy.deepcopy(plain).double(), images.double(), labels)
    ours, eager = ((gradients(model, images, labels) - exact).norm() for model in (patched, plain))
    assert ours <= 2 * eager
    losses, served = served_by(lambda: train(patched, images, labels))
    assert served == {"exact": 200}
    assert_close(losses, train(plain, images, labels), rtol=0.05, atol=0.05)
    assert losses[-1] < losses[0] / 2
