"""Forwards that torch.fx alone would get wrong. Each must keep its meaning, fused or not."""

import copy
import functools
import random
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import pytest
import styled_models
import torch
import torch.nn.functional as F
from patch_models import SHAPE, Bottleneck, check_same, net, with_patched
from torch import nn

import autotune

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_builds")]
SCALE = 1.0


def counts(self, x):
    self.calls += 1
    return self.relu(self.bn(x)) * self.calls


def appends(self, x):
    self.history.append(1)
    return self.relu(self.bn(x)) * len(self.history)


def without_gradients(self, x):
    with torch.no_grad():
        return self.relu(self.bn(x))


def draws(self, x):
    return self.relu(self.bn(x)) * random.Random(len(self.history)).random()


def reuses(self, x):
    out = self.bn(x)
    return self.relu(out), out


def reuses_the_sum(self, x):
    out = alias = self.bn(x)
    out += x
    return self.relu(out), alias


def changes_the_input(self, x):
    out = self.bn(x)
    x.view(-1).mul_(3)
    return self.relu(out + x)


def changes_the_input_in_a_layer(self, x):
    return self.relu(self.bn(x) + self.relu_(x))


def overwrites_the_residual(self, x):
    x += self.bn(self.conv(x))
    return self.relu_(x)


def reads_the_statistics(self, x):
    mean = self.bn.running_mean.view(4, 1, 1)
    return self.relu(self.bn(x) + x * mean)


def reads_a_missing_output(self, x):
    return self.relu(self.bn(x)) * (2 if self.silent(x) is None else 3)


class Doubled(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


def falls_back(self, x):
    try:
        x = x.view(5, -1)
    except RuntimeError:
        x = -x
    return self.relu(self.bn(x))


def sets_the_config(self, x):
    self.config.table["calls"] = len(self.config.table)
    return self.relu(self.bn(x))


def reshapes_the_argument(self, x):
    x.transpose_(2, 3).unsqueeze_(0)
    return self.relu(self.bn(x[0])) * (2 if x.ndim == 4 else 3)


def nothing_if_nonzero(self, x):
    return None if x.any() else x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (counts, "counts assigns an attribute"),
        (appends, "tracing raised"),
        (without_gradients, "has a `with` or `try` block"),
        (falls_back, "has a `with` or `try` block"),
        (sets_the_config, "tracing raised"),
        (reshapes_the_argument, "depends on a tensor"),
        (lambda self, x: self.relu(self.bn(x)) * (2 if x[0].ndim == 3 else 3), "depends on a tensor"),
        (lambda self, x: self.relu(self.bn(x)) * (2 if int(x[0, 0, 0, 0]) else 3), "depends on a tensor"),
        (lambda self, x: self.relu(self.bn(x)) * (self.config == self.config), "compares or prints"),
        (lambda self, x: self.relu(self.bn(x)) * next(self.config.steps), "tracing raised"),
        (lambda self, x: self.relu(self.bn(x)) * len(self.config.table.copy()), "uses dict.copy"),
        (lambda self, x: self.relu(self.bn(x)) * self.config.doubled.get("gain"), "not a Python function"),
        (draws, "it uses random"),
        (reuses, "before the relu is also used elsewhere"),
        (reuses_the_sum, "before the relu is also used elsewhere"),
        (changes_the_input, "an in-place operation in the middle"),
        (changes_the_input_in_a_layer, "an in-place operation in the middle"),
        (overwrites_the_residual, "overwrites a tensor"),
        (reads_the_statistics, "also uses its parameters or buffers"),
        (reads_a_missing_output, "it tests for None"),
        (lambda self, x: self.relu(self.bn(x) + self.clears(x)), "runs in the middle of the pattern"),
        (lambda self, x: self.relu(self.bn(x) + self.bn(x * 2).tanh()), "its buffers are updated again"),
        (lambda self, x: self.relu(self.bn(x).add(x, alpha=2)), "has options"),
        (lambda self, x: self.relu(self.bn(x) + 1), "takes a constant"),
        (lambda self, x: self.relu(self.bn(x)) * isinstance(x + 1, torch.Tensor), "type of a computed value"),
        (lambda self, x: self.relu(self.bn(x)) * (x.contiguous() is x), "compares objects with `is`"),
        (lambda self, x: self.relu(self.bn(x)) * (self.function == F.relu), "compares or prints"),
        (lambda self, x: self.relu(self.bn(x)) * len(f"{x.shape}"), "depends on a tensor"),
        (lambda self, x: self.relu(self.bn(x)) * (x.grad is None), "reads .grad"),
    ],
)
def test_what_is_declined_runs_as_written(forward, reason, capsys):
    clears = net(lambda self, x: x.zero_() if x.any() else x)
    model = net(forward, calls=0, history=[], function=F.relu, silent=net(nothing_if_nonzero), clears=clears)
    model.config = SimpleNamespace(table={}, steps=iter(range(9)), doubled=Doubled(gain=2))
    patched = autotune.patch(copy.deepcopy(model), fuse=True)
    assert reason in capsys.readouterr().err
    assert (patched.calls, patched.history) == (0, [])
    for _ in range(2):
        assert check_same(model, patched) == {}


def test_other_in_place_operators_stay_in_place():
    def forward(self, x):
        x *= 2
        return self.relu(self.bn(x))

    assert check_same(*with_patched(net(forward))) == {"relu": 1}


def test_attributes_globals_and_closures_are_read_on_every_call(monkeypatch):
    shift = 0

    def forward(self, x):
        return self.relu(self.bn(x)) * self.scale * SCALE + shift + self.offset

    model, patched = with_patched(net(forward, scale=1, offset=torch.zeros(1)))
    assert check_same(model, patched) == {"relu": 1}
    model.scale = patched.scale = 2
    assert check_same(model, patched) == {"relu": 1}
    model.offset = patched.offset = torch.ones(1)
    assert check_same(model, patched) == {"relu": 1}
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert check_same(model, patched) == {"relu": 1}
    shift = 4
    assert check_same(model, patched) == {"relu": 1}
    monkeypatch.setattr(type(model), "forward", lambda self, x: -x)
    assert check_same(model, patched) == {}


@pytest.mark.parametrize("other", [property(lambda self: 2.0), 2.0])
def test_a_property_that_is_replaced_is_read_again(other):
    model = net(lambda self, x: self.relu(self.bn(x)) * self.scale)
    type(model).scale = property(lambda self: 1.0)
    model, patched = with_patched(model)
    assert check_same(model, patched) == {"relu": 1}
    type(model).scale = other
    assert check_same(model, patched) == {"relu": 1}


@pytest.mark.parametrize("times", [lambda factor: lambda x: x * factor, lambda factor: lambda x, by=factor: x * by])
def test_a_compiled_graph_keeps_apart_functions_that_share_their_code(times):
    model, patched = with_patched(net(lambda self, x: self.scale(self.relu(self.bn(x))), scale=times(1.0)))
    compiled, x = torch.compile(lambda x: patched(x), backend="eager", fullgraph=True), torch.randn(SHAPE)
    unpatched = torch.compile(lambda x: model(x), backend="eager")  # PyTorch 2.11 itself misses the new default
    torch.testing.assert_close(compiled(x), unpatched(x))
    model.scale = patched.scale = times(2.0)
    torch.testing.assert_close(compiled(x), unpatched(x))
    assert check_same(model, patched) == {"relu": 1}


def test_a_compiled_graph_notices_a_forward_that_is_decorated_anew():
    def times(factor, forward=lambda self, x: self.relu(self.bn(x))):
        return lambda self, x: forward(self, x) * factor

    model, patched = with_patched(net(times(1.0)))
    compiled, x = torch.compile(lambda x: patched(x), backend="eager", fullgraph=True), torch.randn(SHAPE)
    torch.testing.assert_close(compiled(x), model(x))
    type(model).forward = times(2.0)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_config_is_read_on_every_call():
    model, patched = with_patched(styled_models.Configured())
    changes = [
        lambda owner: None,
        lambda owner: setattr(owner.config, "pads", False),
        lambda owner: owner.scaling.scales.update(out=3),
        lambda owner: owner.scaling.scales.update(out=3.5),
        lambda owner: setattr(owner, "config", SimpleNamespace(tf_padding=True)),
        lambda owner: setattr(owner, "scaling", namedtuple("Scaling", "gain")(7)),
    ]
    for change in changes:
        for each in (model, patched):
            change(each)
        assert check_same(model, patched) == {"relu": 1}


def test_a_branch_on_a_size_is_guarded_by_its_outcome_and_not_by_the_size():
    model, patched = with_patched(styled_models.Configured())
    for height in range(4, 24):
        assert check_same(model, patched, torch.randn(2, 4, height, 6)) == {"relu": 1}


def test_loops_and_branches_on_an_arguments_sizes_and_type():
    def forward(self, x):
        for _ in range(x.size(0)):
            x = self.relu(self.bn(x))
        return x

    def outer(self, x):
        scale = 2 if isinstance(x, nn.Parameter) else 3 if x.dtype == torch.float32 else 4
        return self.relu(self.bn(x.float())).view(*x.shape[:2], -1) * scale * len(x)

    model, patched = with_patched(net(forward))
    assert [check_same(model, patched, torch.randn(count, 4, 6, 6)) for count in (1, 3)] == [{"relu": 1}, {"relu": 3}]
    model, patched = with_patched(net(outer))
    for x in (torch.randn(SHAPE), nn.Parameter(torch.randn(SHAPE)), torch.randn(3, 4, 2, 2).double()):
        assert check_same(model, patched, x) == {"relu": 1}


@pytest.mark.parametrize("subclass", [False, True])
def test_wrapping_a_fused_class(subclass):
    model, patched = with_patched(net(lambda self, x: self.relu(self.bn(self.block(x))), block=Bottleneck()))
    for each in (model, patched):
        kind = type(each.block)
        shifted = functools.wraps(kind.forward)(lambda self, x, inner=kind.forward: inner(self, x) - 1)
        if subclass or each is model:
            each.block.__class__ = type("Shifted", (kind,), {"forward": shifted})
        else:
            kind.forward = shifted
    assert check_same(model, patched)["relu"] >= 1
    check_same(model.block, patched.block)


def test_a_setting_that_keeps_changing_is_traced_a_bounded_number_of_times():
    model, patched = with_patched(net(lambda self, x, step=0: self.relu(self.bn(x)) * step))
    x = torch.randn(SHAPE)
    with pytest.warns(autotune.AutotuneWarning, match="16 different settings"):
        fused = [bool(check_same(model, patched, x, step)) for step in range(20)]
    assert fused == [True] * 15 + [False] * 5


def test_optional_arguments():
    def forward(self, x, skip=None, *, flip=False):
        out = self.bn(-x if flip else x)
        return self.relu(out if skip is None else out + skip)

    model, patched = with_patched(net(forward))
    x = torch.randn(SHAPE)
    assert check_same(model, patched, x, flip=True) == {"relu": 1}
    assert check_same(model, patched, x, x + 1) == {"add": 1}
    assert check_same(model, patched, x, None) == {"relu": 1}
    with pytest.raises(TypeError, match="unexpected keyword argument 'flop'"):
        patched(x, flop=True)


def test_modes_of_the_whole_and_of_parts():
    def forward(self, x):
        out = F.dropout(self.relu(self.bn(self.block(x))), 0.5, self.training)
        return out * 2 if self.training else out

    model, patched = with_patched(net(forward, block=Bottleneck()))
    for path, training in [("", False), ("", True), ("bn", False), ("block", False), ("", False), ("bn", True)]:
        for each in (model, patched):
            each.get_submodule(path).train(training)
        assert check_same(model, patched) == {"relu": 3, "add": 1}


def test_a_feature_that_a_hook_stores_in_the_middle_of_the_forward():
    def forward(self, x):
        out = self.relu(self.bn(self.conv(x)))
        return out if self.feature is None else out + self.feature

    model, patched = with_patched(net(forward, feature=None))
    for each in (model, patched):
        each.conv.register_forward_hook(lambda _, __, out, owner=each: setattr(owner, "feature", out))
    for _ in range(2):
        assert check_same(model, patched) == {}


CHANGES = {
    "mode": lambda owner: owner.eval(),
    "layer": lambda owner: setattr(owner, "bn", nn.GroupNorm(2, 4)),
    "step": lambda owner: setattr(owner, "relu", nn.Tanh()),
    "block": lambda owner: setattr(owner, "block", nn.Sigmoid()),
    "hook": lambda owner: owner.relu.register_forward_hook(lambda _, __, out: out + 1),
}


def in_steps(self, x):
    out = self.conv(x)
    out = self.bn(out)
    return F.dropout(self.block(self.relu(out)), 0.5, self.training)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("sequential", [False, True])
def test_a_hook_changes_the_model_in_the_middle_of_the_forward(change, sequential):
    plain = net(in_steps, block=nn.Sequential(nn.Softplus()))
    if sequential:
        plain = nn.Sequential(OrderedDict((name, getattr(plain, name)) for name in ("conv", "bn", "relu", "block")))
    model, patched = with_patched(plain)
    for each in (model, patched):
        each.conv.register_forward_hook(lambda *_, owner=each: CHANGES[change](owner) and None)
    assert check_same(model, patched) == ({"relu": 1} if change in ("mode", "block") else {})


@pytest.mark.parametrize(
    "rest",
    [
        lambda self, x: x * 2 if self.training else x,
        lambda self, x: self.block[0](x),
        lambda self, x: self.function(x),
    ],
    ids=["mode", "item", "function"],
)
def test_a_forward_that_depends_on_what_a_hook_may_change_runs_as_written(rest):
    def change(owner):
        owner.block, owner.function = nn.Sequential(nn.Tanh()), torch.cos
        owner.eval()

    def forward(self, x):
        return rest(self, self.relu(self.bn(self.conv(x))))

    model, patched = with_patched(net(forward, block=nn.Sequential(nn.Sigmoid()), function=torch.sin))
    assert check_same(model, patched) == {"relu": 1}
    for each in (model, patched):
        each.conv.register_forward_hook(lambda *_, owner=each: change(owner))
    assert check_same(model, patched) == {}


@pytest.mark.parametrize(
    ("name", "replacement", "calls"),
    [
        ("relu", nn.ELU(), {}),
        ("bn1", nn.GroupNorm(2, 4), {"relu": 1, "add": 1}),
        ("bn1", nn.Identity(), {"relu": 1, "add": 1}),
        ("downsample", nn.Conv2d(4, 4, 1), {"relu": 2, "add": 1}),
    ],
)
def test_replacing_a_submodule(name, replacement, calls):
    model, patched = with_patched(Bottleneck())
    for each in (model, patched):
        setattr(each, name, copy.deepcopy(replacement))
    assert check_same(model, patched) == calls
