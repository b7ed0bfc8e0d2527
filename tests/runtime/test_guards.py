"""A compiled model checks little of ours at each step, and still notices what a program changes."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import autotune

X = torch.randn(2, 4, 3, 3)


@pytest.fixture(autouse=True)
def served_by_torch(cache):
    torch.compiler.reset()
    with autotune.configure(on_miss="torch", allow_torch=True):
        yield


def shifted(x):
    return x + 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)

    def forward(self, x):
        return shifted(self.last(F.relu(self.norm(self.conv(x)))))


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count)), nn.Linear(3, 3))


def call(model, x):
    return model(x)


def values_read(model):
    """By the guards of its graph, at each step. Not the hooks of a fused forward's modules, which 2.14 checks."""
    torch.compiler.reset()
    torch.compile(call, backend="eager", fullgraph=True)(model, X)
    [entry] = _debug_get_cache_entry_list(call.__code__)
    return sum(not each.endswith("_hooks") for each in re.findall("Manager: source=([^,]*)", str(entry.guard_manager)))


@pytest.mark.parametrize("fuse", [False, True])
def test_patching_adds_few_guards_however_many_layers_there_are(fuse):
    def extra(model):
        return values_read(autotune.patch(copy.deepcopy(model), fuse=fuse, verbose=False)) - values_read(model)

    few, many = extra(blocks(2)), extra(blocks(4))
    assert few <= 170
    assert many <= few + 4


def wrap(patch, owner, name):
    found = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: found(*args, **kwargs))


def test_each_change_that_a_program_can_make_gets_a_new_graph(monkeypatch):
    class Other(autotune.nn.BatchNorm2d):
        pass

    model, graphs = autotune.patch(blocks(2), fuse=True, verbose=False), []
    changes = {
        "a function of F": lambda patch: wrap(patch, F, "batch_norm"),
        "PyTorch's forward": lambda patch: wrap(patch, nn.Linear, "forward"),
        "PyTorch's method": lambda patch: wrap(patch, nn.Conv2d, "_conv_forward"),
        "our forward": lambda patch: wrap(patch, autotune.nn.Conv2d, "forward"),
        "the model's forward": lambda patch: wrap(patch, Block, "forward"),
        "a helper": lambda patch: patch.setitem(globals(), "shifted", lambda x: x + 2),
        "a helper's code": lambda patch: patch.setattr(shifted, "__code__", (lambda x: x + 2).__code__),
        "a later layer's class": lambda patch: patch.setattr(model[1].last, "__class__", Other),
        "a later layer's attribute": lambda patch: patch.setattr(model[1].norm, "eps", 0.5),
        "a base class": lambda patch: patch.setattr(autotune.Layer, "_check_input_dim", lambda *_: None, raising=False),
    }
    compiled = torch.compile(call, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    compiled(model, X)
    for name, change in changes.items():
        # Every other graph stays, so one that overlooked this change would serve.
        with monkeypatch.context() as patch, torch._dynamo.config.patch(recompile_limit=len(changes) + 1):
            graphs.clear()
            change(patch)
            torch.testing.assert_close(compiled(model, X), model(X))
            assert len(graphs) == 1, name
    graphs.clear()
    compiled(model, X)
    assert not graphs
