"""An op may save a tensor that the model's own code does not. The model must still be free to overwrite it."""

import copy
import math
from functools import partial

import language_models as lm
import pytest
import torch
import torch.nn.functional as F
from language_models import turned
from patch_models import net
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import autotune
from autotune import ops
from autotune.patching import heads

X = torch.randn(3, 5, lm.WIDTH, generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 0.05, "atol": 0.1}
pytestmark = pytest.mark.usefixtures("with_operators")  # the ops then save what their kernels would


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def centred(self, x):
    return rms(x.float() - x.float().mean(-1, keepdim=True)).to(x.dtype) * self.weight


def of(forward, **members):
    return net(forward, weight=nn.Parameter(torch.linspace(0.5, 1.5, lm.WIDTH)), **members)


def with_patched(model, fuse=True):
    return model.bfloat16(), autotune.patch(copy.deepcopy(model), fuse=fuse, verbose=False)


def gradients(model, run):
    x = X.bfloat16().requires_grad_()
    result = run(model, x * 1)
    seed = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result.dtype)
    return torch.autograd.grad(result, [x, *model.parameters()], seed, materialize_grads=True)


def added_in_place(model, x):
    x += 3 * model(x)
    return x


def in_checkpoint(model, x):
    """There, autograd would not even notice that a saved tensor has changed."""
    return checkpoint(lambda x: added_in_place(model, x * 1).mul(0.1).exp(), x, use_reentrant=False)


PARTS = {
    "rms_norm": lm.Norm,
    "layer_norm": lambda: of(centred),
    "gelu": lambda: of(lambda s, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "gate": lambda: of(lambda s, x: (F.silu(x.float()) * x.flip(0)).to(x.dtype)),
    "view": lambda: of(lambda s, x: rms(x.view(15, -1).float()).to(x.dtype).view(x.shape)),
    "learned angles": lambda: of(lambda s, x: ((y := x.float()) * s.weight + turned(y) * s.weight.flip(0)).to(x.dtype)),
}


@pytest.mark.parametrize("name", PARTS)
def test_an_input_may_be_overwritten(name):
    model, patched = with_patched(PARTS[name]())
    for run in (added_in_place, in_checkpoint):
        assert_close(gradients(patched, run), gradients(model, run), **CLOSE)


def test_a_weight_that_is_only_added_to_may_be_updated():
    def with_update(model, x):
        result = model(x)
        model.weight.detach().mul_(2)
        return result

    model, patched = with_patched(of(lambda s, x: (rms(x.float()) * (1.0 + s.weight.float())).type_as(x)))
    assert_close(gradients(patched, with_update), gradients(model, with_update), **CLOSE)


def adds_to_the_sum(self, x):
    total = x + x.flip(0)
    total += self.norm(total)
    return total * 2


def returns_a_view_of_the_sum(self, x):
    return self.norm(total := x + x.flip(0)), total.view(x.shape)


def overwrites_a_product(self, x):
    result = self.norm(projected := self.dense(x))
    projected.view(-1).zero_()
    return result


@pytest.mark.parametrize(
    ("forward", "run"),
    [
        (adds_to_the_sum, lambda model, x: model(x)),
        (returns_a_view_of_the_sum, lambda model, x: (both := model(x))[1].add_(both[0])),
        (overwrites_a_product, lambda model, x: model(x)),
    ],
)
def test_a_value_of_the_forward_may_be_overwritten(forward, run):
    model, patched = with_patched(of(forward, norm=lm.Norm(), dense=nn.Linear(lm.WIDTH, lm.WIDTH)))
    assert_close(gradients(patched, run), gradients(model, run), **CLOSE)


def test_nothing_is_copied_that_could_not_be_overwritten(monkeypatch):
    clone, copies = torch.Tensor.clone, []
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copies.append(tensor) or clone(tensor))

    def is_copied(model, dtype, mode=torch.enable_grad):
        patched = autotune.patch(model.to(dtype), fuse=True, verbose=False)
        x = X.to(dtype, copy=True).requires_grad_()
        copies.clear()
        with mode():
            patched(x)
        return bool(copies)

    assert is_copied(lm.Norm(), torch.bfloat16)
    assert not is_copied(lm.Norm(), torch.bfloat16, torch.no_grad)
    assert not is_copied(lm.Norm(), torch.float32)  # its own code saves the input too
    assert not is_copied(of(lambda s, x: rms(s.dense(x).float()), dense=nn.Linear(16, 16)), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_may_be_overwritten(dtype, monkeypatch):
    monkeypatch.setattr(heads, "FEWEST_LOGITS", 1)
    words, model, outcomes = torch.arange(14).view(2, 7), lm.LanguageModel().to(dtype), []
    for each in (autotune.patch(copy.deepcopy(model)), model):
        result = each(words, words)
        result["logits"].detach().div_(0.1)
        outcomes.append(torch.autograd.grad(result["loss"], each.head.weight))
    assert_close(*outcomes, rtol=0.05, atol=3e-3)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_input_of_a_norm_that_autocast_widens_may_be_overwritten(name, monkeypatch):
    for place in ("definition", "routes"):  # as on CUDA
        monkeypatch.setattr(f"autotune_kernels.rowwise.{place}.is_widened", lambda x: x.dtype == torch.bfloat16)
    monkeypatch.setattr("autotune_kernels.rowwise.routes.WIDENS_RMS_NORM", True)
    ours = net(lambda s, x: getattr(ops, name)(x, (lm.WIDTH,), eps=1e-5))
    theirs = net(lambda s, x: getattr(F, name)(x.float(), (lm.WIDTH,), eps=1e-5))
    assert_close(gradients(ours, added_in_place)[0], gradients(theirs, added_in_place)[0], **CLOSE)


def test_a_first_call_under_selective_checkpointing():
    def policy(context, operator, *args, **kwargs):
        is_product = operator is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    def run(model, x):
        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(lambda x: model(x).sin(), x, use_reentrant=False, context_fn=contexts)

    model, patched = with_patched(nn.Sequential(lm.Gated(), lm.Gated()))
    assert_close(gradients(patched, run), gradients(model, run), rtol=0.05, atol=0.01)
