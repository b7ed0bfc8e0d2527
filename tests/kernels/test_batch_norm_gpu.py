"""Batch norm at full size, and with CUDA's streams and graphs."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import request_for, workload_of
from torch.testing import assert_close

from autotune import ops
from autotune.core.device import choose
from autotune.runtime import kernels
from autotune.runtime.launch import make_launch
from autotune.store.binaries import Binaries

pytestmark = pytest.mark.gpu

TRAINING = [
    (32, 64),
    (32, 256),
    (16, 64, 512),
    (4, 64, 64, 64),
    (8, 64, 1024, 1024),
    (4, 128, 32, 32),
    (8, 64, 30, 30),
    (16, 1024, 512),
]
INFERENCE = [(32, 64), (4, 8, 4, 4), (8, 64, 2048, 2048)]
BACKWARD = [(32, 64), (8, 64, 32, 32), (4, 128, 32, 32), (4, 64, 64, 64), (8, 64, 30, 30)]


def make(shape, dtype):
    mean, variance, weight, bias = (torch.rand(shape[1], device="cuda") + 0.5 for _ in range(4))
    return torch.randn(shape, dtype=dtype, device="cuda"), mean, variance, weight, bias


def assert_matches_torch(x, before, training, y, after, gradient=None, gradients=()):
    """Against PyTorch in float32, a few channels at a time, so that its copies stay small."""
    tolerance = 2e-2 if x.dtype == torch.bfloat16 else 1e-2
    step = max(x.shape[1] * 2**26 // x.numel(), 1)
    for start in range(0, x.shape[1], step):
        part = slice(start, start + step)
        mean, variance, weight, bias = (tensor[part].detach().clone() for tensor in before)
        leaves = [tensor.requires_grad_() for tensor in (x[:, part].detach().float(), weight, bias)]
        expected = F.batch_norm(leaves[0], mean, variance, weight, bias, training)
        actual = [y[:, part].float(), after[0][part], after[1][part]]
        assert_close(actual, [expected, mean, variance], rtol=tolerance, atol=tolerance)
        if gradient is not None:
            actual = [gradients[0][:, part].float(), gradients[1][part], gradients[2][part]]
            assert_close(
                actual, torch.autograd.grad(expected, leaves, gradient[:, part].float()), rtol=tolerance, atol=tolerance
            )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "training"),
    [
        pytest.param(shape, training, marks=[pytest.mark.huge] * (math.prod(shape) >= 2**31))
        for training, shapes in ((True, TRAINING), (False, INFERENCE))
        for shape in shapes
    ],
    ids=str,
)
def test_forward_correctness_set(shape, training, dtype):
    x, *rest = make(shape, dtype)
    before = [tensor.clone() for tensor in rest]
    assert_matches_torch(x, before, training, ops.batch_norm(x, *rest, training), rest)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", BACKWARD, ids=str)
def test_backward_correctness_set(shape, dtype):
    x, *rest = make(shape, dtype)
    before, gradient = [tensor.clone() for tensor in rest], torch.randn_like(x)
    leaves = [tensor.requires_grad_() for tensor in (x, *rest[2:])]
    y = ops.batch_norm(x, *rest, True)
    assert_matches_torch(x, before, True, y, rest, gradient, torch.autograd.grad(y, leaves, gradient))


def launch_of(function, strategy, arguments, cache):
    op, workload, device = function.definition, workload_of(function, *arguments), choose("cuda")
    configs = (*op.space(workload, device), *op.default_configs(workload, device, generic=True))
    request = request_for(op, workload, next(each for each in configs if each["strategy"] == strategy), device)
    return make_launch(request, kernels.obtain(request, Binaries(cache)))


@pytest.mark.parametrize(
    ("strategy", "shape"),
    [
        ("channel", (1, 33, 8192, 8192)),
        ("grid", (9, 960, 512, 512)),
        ("columns", (5400, 8200, 7, 7)),
        ("generic", (2, 33, 8192, 4097)),
    ],
    ids=str,
)
@pytest.mark.huge
def test_past_two_to_the_31_elements(strategy, shape, shared_cache):
    x, *rest = make(shape, torch.float16)
    assert x.numel() > 2**31
    before, gradient = [tensor.clone() for tensor in rest], torch.randn_like(x)
    arguments = (x, *rest, True, 0.1, 1e-5)
    y, mean, rstd = launch_of(ops.batch_norm, strategy, arguments, shared_cache)(*arguments)
    arguments = (gradient, x, rest[2], mean, rstd, True, None, 1e-5)
    gradients = launch_of(ops.batch_norm_backward, strategy, arguments, shared_cache)(*arguments)
    assert_matches_torch(x, before, True, y, rest, gradient, gradients)


def test_the_current_stream_is_used():
    x, *rest = make((32, 64), torch.float16)
    expected, late, stream = ops.batch_norm(x, *rest), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the copy
        y = ops.batch_norm(late.copy_(x), *rest)
    stream.synchronize()
    assert torch.equal(y, expected)


def test_a_call_can_be_captured_in_a_graph():
    x, *rest = make((32, 64), torch.float16)
    ops.batch_norm(x, *rest)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.batch_norm(x, *rest)
    x.normal_()
    graph.replay()
    assert torch.equal(y, ops.batch_norm(x, *rest))
