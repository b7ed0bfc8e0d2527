"""The row-wise ops on a card: fixed sums, assertions and the largest tensors."""

import subprocess
import sys

import pytest
import torch
from helpers import request_for, workload_of
from torch.nn import functional as F
from torch.testing import assert_close

from autotune import ops
from autotune.core.device import choose
from autotune.runtime import kernels
from autotune.runtime.launch import make_launch
from autotune.store.binaries import Binaries

pytestmark = pytest.mark.gpu


def test_a_weights_gradient_is_the_same_in_every_run():
    x, given = torch.randn(2, 20011, 768, device="cuda")
    weight, bias = (each.requires_grad_() for each in torch.randn(2, 768, device="cuda"))
    first, *others = (
        torch.autograd.grad(ops.layer_norm(x, (768,), weight, bias), (weight, bias), given) for _ in range(4)
    )
    for each in others:
        assert_close(each, first, rtol=0, atol=0)
    assert_close(
        first, torch.autograd.grad(F.layer_norm(x, (768,), weight, bias), (weight, bias), given), rtol=1e-4, atol=2e-3
    )


def test_a_target_out_of_range_is_an_assertion():
    code = """
import torch, autotune
autotune.configure(allow_torch=False)
autotune.ops.cross_entropy(torch.randn(12, 301).cuda(), torch.tensor([0] * 11 + [301]).cuda()).item()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "a target of cross_entropy is out of range" in done.stderr


@pytest.mark.huge
@pytest.mark.parametrize("name", ["rms_norm", "softmax", "cross_entropy"])
def test_over_two_billion_elements(name, cache):
    """Without the check before a first call, which would need ten times the memory."""
    width = 8192 if name == "rms_norm" else 50257
    x = torch.randn(2**31 // width + 9, width, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(width, x.shape[:1], device="cuda")
    function, device = getattr(ops, name), choose("cuda")
    op = function.definition

    def values_of(rows):
        given = {
            "rms_norm": ((width,), None, 1e-5),
            "softmax": (-1,),
            "cross_entropy": (target[rows], None, None, -100, None, "none"),
        }
        bound = op.signature.bind(x[rows], *given[name])
        bound.apply_defaults()
        return bound.arguments

    workload = workload_of(function, **values_of(slice(None)))
    request = request_for(op, workload, op.default_config(workload, device), device)
    out = make_launch(request, kernels.obtain(request, Binaries(cache)))(*values_of(slice(None)).values())[0]
    for rows in slice(16), slice(-16, None):
        assert_close(out[rows], op.run_torch(values_of(rows))[0], rtol=1.6e-2, atol=1e-6)
