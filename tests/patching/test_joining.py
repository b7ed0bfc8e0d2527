"""A convolution joins the batch norm after it where that changes nothing, and only where it was measured to gain."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from conformance import prebuild
from helpers import entries, served_by
from patch_models import SHAPE, Bottleneck, ResNet, check_same, net, with_patched
from torch import nn
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.runtime import dispatch, fused_calls
from autotune.watching import FusedCall

OPS = (ops.conv2d_batch_norm, ops.conv2d_batch_norm_relu, ops.conv2d_batch_norm_activation)


def images():
    return torch.randn(SHAPE, generator=torch.manual_seed(1)).contiguous(memory_format=torch.channels_last)


@contextmanager
def gaining(hopes=lambda call, kind: True):
    """As if every join had won. Gives the calls of each op, by the end of its name."""
    calls = Counter()

    def counted(op):
        nowait = op.nowait
        return lambda *given: calls.update([op.__name__.rpartition("_")[2]]) or nowait(*given)

    with (
        autotune.configure(on_miss="torch", allow_torch=True),
        mock.patch.multiple(FusedCall, _has_hope=hopes, serves=lambda *_: True),
        mock.patch.object(fused_calls, "_needs_winner", return_value=False),
        mock.patch.object(OPS[0], "nowait", counted(OPS[0])),
        mock.patch.object(OPS[1], "nowait", counted(OPS[1])),
        mock.patch.object(OPS[2], "nowait", counted(OPS[2])),
    ):
        dispatch.forget_plans()
        try:
            yield calls
        finally:
            dispatch.forget_plans()


def joins(model, patched, x=None):
    with gaining() as calls:
        check_same(model, patched, images() if x is None else x)
    return calls


class NormAndActivation(nn.BatchNorm2d):
    """As timm writes it."""

    def forward(self, x):
        torch._assert(x.ndim == 4, "expected 4D input")
        if self.training:
            self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.silu(F.batch_norm(x, *state, self.training, self.momentum, self.eps), inplace=True)


class Standardised(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight - weight.mean(), bias)


def test_every_convolution_of_a_resnet_joins_in_training_and_in_inference():
    model, patched = with_patched(ResNet().to(memory_format=torch.channels_last))
    assert joins(model, patched) == {"relu": 7, "norm": 1}
    assert not joins(model.eval(), patched.eval())  # a backward pass would have to convolve again
    with torch.no_grad():
        assert joins(model, patched) == {"relu": 7, "norm": 1}


def test_nothing_joins_without_fuse():
    def forward(self, x):
        return F.linear(self.bn(self.conv(x)), self.square)

    block = net(forward, square=nn.Parameter(torch.eye(6)))
    assert [joins(*with_patched(block, fuse=fuse)) for fuse in (False, True)] == [{}, {"norm": 1}]


def chain(self, x):
    return self.relu(self.bn(self.conv(x)))


def used_twice(self, x):
    y = self.conv(x)
    return self.relu(self.bn(y)) + y


def input_overwritten(self, x):
    y = self.conv(x)
    x.mul_(2)
    return self.relu(self.bn(y))


def weight_overwritten(self, x):
    y = self.conv(x)
    self.conv.weight.data.mul_(2)
    return self.relu(self.bn(y))


def residual_is_input(self, x):
    return self.relu(x + self.bn(self.conv(x)))


def residual_in_another_layout(self, x):
    return self.relu(x.contiguous() + self.bn(self.conv(x)))


@pytest.mark.parametrize(
    ("forward", "layers", "expected"),
    [
        (chain, {"bn": nn.BatchNorm2d(4, momentum=None)}, {"relu": 1}),
        (chain, {"bn": nn.BatchNorm2d(4, affine=False, track_running_stats=False)}, {"relu": 1}),
        (chain, {"relu": nn.Hardswish()}, {"activation": 1}),
        (chain, {"relu": nn.Tanh()}, {"norm": 1}),
        (chain, {"bn": NormAndActivation(4), "relu": nn.Identity()}, {"activation": 1}),
        (residual_is_input, {}, {"relu": 1}),
        (chain, {"conv": nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")}, {}),
        (chain, {"conv": nn.Conv2d(4, 4, 2, padding="same")}, {}),
        (chain, {"conv": Standardised(4, 4, 1)}, {}),
        (used_twice, {}, {}),
        (input_overwritten, {}, {}),
        (weight_overwritten, {}, {}),
        (residual_in_another_layout, {}, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_joins_only_where_that_changes_nothing(forward, layers, expected):
    assert joins(*with_patched(net(forward, **copy.deepcopy(layers)))) == expected


def test_a_hook_or_a_replaced_method_of_the_convolution_runs(monkeypatch):
    pair = with_patched(net(chain))
    handles = [each.conv.register_forward_hook(lambda layer, args, out: out.square()) for each in pair]
    assert not joins(*pair)
    for handle in handles:
        handle.remove()
    assert joins(*pair) == {"relu": 1}
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, weight, bias: torch.conv2d(x, weight).square())
    assert not joins(*pair)


def test_untuned_a_model_makes_the_separate_calls():
    model, patched = with_patched(ResNet().to(memory_format=torch.channels_last))
    with autotune.configure(on_miss="torch", allow_torch=True):
        assert served_by(lambda: check_same(model, patched, images())) == ({"relu": 5, "add": 2}, {"torch": 17})


def side_by_side(self, x):
    x = x.sin()
    first, second = self.conv(x), self.other(x)
    return self.relu(self.bn(first)) * self.bn2(second)


@pytest.mark.parametrize("name", ["relu", "norm"])
def test_one_convolution_may_wait_for_its_join_while_another_of_the_same_input_does_not(name):
    pair = with_patched(net(side_by_side, other=nn.Conv2d(4, 4, 1), bn2=nn.BatchNorm2d(4)))
    with gaining(lambda call, kind: call._name.endswith(name)) as calls:
        check_same(*pair, images())
    assert calls == {name: 1}


def test_a_recording_has_the_joined_workloads_and_the_separate_ones(tmp_path):
    _, patched = with_patched(Bottleneck().to(memory_format=torch.channels_last))
    with autotune.configure(allow_torch=True), autotune.record(tmp_path / "recorded.yaml"), torch.autocast("cpu"):
        patched(images().bfloat16()).sum().backward()
    found = Counter(entry.op.name for entry in entries(tmp_path / "recorded.yaml"))
    assert (found["conv2d_batch_norm_relu"], found["conv2d"], found["batch_norm_relu"]) == (3, 2, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_on_the_kernels_follows_the_unpatched_model(compiled):
    model, patched = with_patched(net(residual_is_input, bn2=None).to(memory_format=torch.channels_last))
    x, outcomes = images(), []
    prebuild(lambda: copy.deepcopy(patched)(x).sum().backward(), "cpu")
    torch.compiler.reset()
    for each in (model, torch.compile(patched, fullgraph=True, backend="aot_eager") if compiled else patched):
        out, served = served_by(lambda: each(x))  # noqa: B023
        outcomes.append((out, torch.autograd.grad(out.square().sum(), [*each.parameters()]), [*each.buffers()]))
    assert served == {"default": 1}
    assert_close(outcomes[1], outcomes[0], rtol=1e-3, atol=1e-4)


def test_a_fusion_that_has_after_needs_our_layers_and_a_test():
    for options in ({"after": (autotune.nn.Conv2d,)}, {"after": (nn.Conv2d,), "accepts": bool}):
        with pytest.raises(autotune.DefinitionError, match="`after` needs `accepts`, and layers"):
            autotune.register_fusion(autotune.Fusion((autotune.nn.BatchNorm2d,), (), print, **options))
    relu = autotune.Step("relu", (F.relu,))
    with pytest.raises(autotune.DefinitionError, match="`is_idle` needs `after`"):
        autotune.register_fusion(autotune.Fusion((autotune.nn.BatchNorm2d,), (relu,), print, is_idle=bool))
