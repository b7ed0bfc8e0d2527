"""The private names of PyTorch: all are there today, and a model stays right without any one of them."""

import importlib.util
import pkgutil

import pytest
import torch
from helpers import python

from autotune.core import torch_private

WITHOUT = """
    import copy, json, pkgutil, sys, torch
    resolve = pkgutil.resolve_name
    def refuse(name):
        if name.startswith("torch") and not any(word in name for word in sys.argv[1:]):
            raise AttributeError(name)
        return resolve(name)
    pkgutil.resolve_name = refuse
    import autotune
    from torch.utils.flop_counter import FlopCounterMode
    torch.backends.cudnn.deterministic = True  # so that the layers wait for their kernels
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.Linear(6, 3))
    patched, x, results = autotune.patch(copy.deepcopy(model), fuse=True), torch.randn(2, 4, 6, 6), []
    for each in (model, patched):
        each(x).sin().sum().backward()
        with torch.autocast("cpu"):
            dtype = each(x).dtype
        with FlopCounterMode(display=False) as counter:
            each(x)
        results.append([[*each.buffers()], each[0].weight.grad, counter.get_total_flops(), dtype.itemsize])
        results[-1].append(torch.fx.symbolic_trace(each)(x))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    print(json.dumps([len(autotune.core.torch_private.missing), autotune.stats()["default"] > 0]))
"""


def test_this_version_has_every_name():
    assert torch_private.missing == []


@pytest.mark.parametrize(("kept", "on_kernels"), [([], False), (["dispatch_stack", "mode_stack"], True)])
def test_a_model_is_right_without_them(kept, on_kernels, shared_cache):
    settings = {"AUTOTUNE_CACHE_DIR": str(shared_cache), "AUTOTUNE_ON_MISS": "default", "AUTOTUNE_ALLOW_TORCH": "1"}
    missing, used_kernels = python(WITHOUT, *kept, **settings)
    assert missing > 20
    assert used_kernels == on_kernels


def test_the_stand_ins_answer_as_pytorch_does(monkeypatch):
    def refuse(name):
        raise AttributeError(name)

    monkeypatch.setattr(pkgutil, "resolve_name", refuse)
    stand_ins = importlib.util.module_from_spec(torch_private.__spec__)
    torch_private.__spec__.loader.exec_module(stand_ins)

    def answers(names):
        x, found = torch.ones(2, 2, requires_grad=True), []
        x.register_hook(lambda gradient: found.append(names.is_batched_gradient(gradient)))
        torch.autograd.grad(x * 2, x, torch.ones(3, 2, 2), is_grads_batched=True)
        torch.func.vmap(lambda row: found.append(names.is_func_wrapped(row)) or row)(x)
        with torch.autograd.forward_ad.dual_level(), torch.device("cpu"):
            found += [names.dual._current_level, names.has_function_mode()]
        found += [names.dual._current_level, names.has_function_mode(), names.is_func_wrapped(x)]
        found += [names.is_alias_of(x, x[1]), names.is_alias_of(x, x + 1), names.is_batched_gradient(x)]
        return found

    assert answers(stand_ins) == answers(torch_private)


def test_meta_tensors_need_no_dynamo_until_something_else_imports_it():
    code = """
        import json, sys, torch
        from autotune.core.torch_private import sparing_dynamo
        found, x = [], torch.empty(4, 8, device="meta")
        @torch._disable_dynamo
        def is_traced():
            return torch.compiler.is_dynamo_compiling()
        def add(y):
            return y + is_traced()
        with sparing_dynamo():
            found += [[*(x * x).sin().shape], is_traced(), "torch._dynamo" in sys.modules]
        found.append("getattr" in vars(torch._compile))
        with sparing_dynamo():
            found.append(torch.compile(add, backend="eager")(torch.zeros(())).item())
            found.append("getattr" in vars(torch._compile))
        print(json.dumps(found))
    """
    assert python(code) == [[4, 8], False, False, False, 0, False]
