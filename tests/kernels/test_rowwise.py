"""Norms, softmax and cross entropy on hard inputs, and their ways with PyTorch's other features.

Most tests have one width, so that they share their kernels.
"""

import copy
import math
from pathlib import Path

import pytest
import torch
from autotune_kernels.rowwise.backward_ops import cross_entropy_backward
from calls.rowwise import exactly
from conformance import prebuild
from helpers import H100, served_by, workload_of
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.checking.check import WrongResultError, check
from autotune.core.device import choose
from autotune.manifest.loading import load
from autotune.workers.checker import Checker
from autotune.workers.task import Task

WIDTH = 301
NAMES = ("layer_norm", "rms_norm", "softmax", "log_softmax", "cross_entropy")


def hard_rows(width, device):
    x = torch.randn(12, width, device=device)
    x[0] += 1e4
    x[1] = 10000.3
    x[2] = 0
    x[3] *= 1e4
    x[4, 1:-1] = -math.inf
    x[5] = -math.inf
    x[6, -1] = math.nan
    x[7, 0] = math.inf
    return x


def arguments_of(name, x):
    if name == "cross_entropy":
        return (torch.full(x.shape[:1], x.shape[1] - 1, device=x.device),), {"reduction": "none"}
    if "softmax" in name:
        return (-1,), {}
    return (x.shape[-1:], torch.linspace(1, 2, x.shape[-1]).to(x)), {"eps": 1e-5}


def with_gradient(function, name, x):
    arguments, options = arguments_of(name, x)
    out = function(x := x.detach().requires_grad_(), *arguments, **options)
    # A row's sum is small. In log-softmax it multiplies the rounding of the saved result, as it does in PyTorch.
    given = (torch.arange(out.numel()).cos() + 2 / x.shape[1]).view(out.shape).to(out)
    return out.detach(), torch.autograd.grad(out, x, given)[0]


def assert_like_pytorch(name, x):
    """On a CPU: on CUDA, PyTorch's float64 RMS norm makes a whole row NaN for one infinity."""
    found, expected = (
        with_gradient(getattr(ops, name), name, x),
        with_gradient(exactly(getattr(F, name)), name, x.cpu()),
    )
    tolerance = 1.6e-2 if x.itemsize == 2 else 2e-5
    of_first = max(tolerance, 5e-3 * (name == "layer_norm"))  # its mean of 1e4 has three decimals in float32
    options = {"equal_nan": True, "msg": lambda text: f"{name}: {text}"}
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours[0].cpu(), theirs[0], rtol=of_first, atol=of_first, **options)
        assert_close(ours[1:].cpu(), theirs[1:], rtol=tolerance, atol=tolerance, **options)


def test_hard_rows(device):
    x = hard_rows(WIDTH, device)
    prebuild(lambda: [with_gradient(getattr(ops, name), name, x) for name in NAMES], device)
    for name in NAMES:
        assert_like_pytorch(name, x)
    assert not ops.layer_norm(x, *arguments_of("layer_norm", x)[0])[1].any()  # a constant row
    lowest = torch.full_like(x, torch.finfo(x.dtype).min)  # as a mask makes it
    assert_close(ops.softmax(lowest, -1), torch.full_like(x, 1 / WIDTH))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype"), [(96, torch.bfloat16), (50257, torch.float32), (600001, torch.bfloat16)])
def test_hard_rows_of_every_strategy(width, dtype):
    x = hard_rows(width, "cuda").to(dtype)
    prebuild(lambda: [with_gradient(getattr(ops, name), name, x) for name in NAMES], "cuda")
    for name in NAMES:
        assert_like_pytorch(name, x)


def test_a_width_of_one(device):
    x = torch.tensor([[3.0], [math.inf], [-1e4]], device=device)
    assert_close(ops.softmax(x, 1), F.softmax(x, 1), equal_nan=True)
    assert_close(ops.softmax(x[0, 0], 0), torch.ones((), device=device))
    assert_close(ops.layer_norm(x, (1,)), F.layer_norm(x, (1,)), equal_nan=True)


def test_ignored_targets(device):
    x = torch.randn(12, WIDTH, device=device).bfloat16().requires_grad_()
    some = torch.tensor([-100, 0, WIDTH - 1] * 4, device=device)
    for target in some, torch.full_like(some, -100):
        ours, theirs = ops.cross_entropy(x, target, out_dtype=torch.float32), F.cross_entropy(x.float(), target)
        assert_close(ours, theirs, equal_nan=True)
        assert_close(*(torch.autograd.grad(each, x) for each in (ours, theirs)))


@pytest.mark.parametrize("bad", [-1, WIDTH, 2**32])
def test_a_target_out_of_range_raises_on_a_cpu(bad):
    with pytest.raises(IndexError, match="out of bounds"):
        ops.cross_entropy(torch.randn(12, WIDTH), torch.tensor([0] * 11 + [bad]), reduction="none")


def test_empty_tensors(device):
    x, weight = torch.ones(0, 8, device=device, requires_grad=True), torch.ones(8, device=device, requires_grad=True)
    target = torch.zeros(0, dtype=torch.int64, device=device)
    calls = [("layer_norm", (8,), weight, weight), ("rms_norm", (8,), weight), ("softmax", 0), ("log_softmax", 1)]
    calls += [("cross_entropy", target, None, None, -100, None, each) for each in ("none", "mean", "sum")]
    for name, *arguments in calls:
        ours, theirs = (
            getattr(each, name)(x, *arguments)
            if "softmax" not in name or each is ops
            else getattr(torch, name)(x, *arguments)
            for each in (ops, F)
        )
        assert_close(ours, theirs, equal_nan=True)
        assert_close(*(torch.autograd.grad(each.sum(), (x, weight), allow_unused=True) for each in (ours, theirs)))


def test_rms_norm_rounds_as_models_spell_it(device):
    x, weight = torch.randn(12, WIDTH, device=device).bfloat16(), torch.randn(WIDTH, device=device).bfloat16()
    normalised = F.rms_norm(x.float(), (WIDTH,))
    spelled = {
        "round_first": weight * normalised.bfloat16(),
        "weight_offset": (normalised * (1 + weight.float())).bfloat16(),
    }
    for option, expected in spelled.items():  # a near tie may go either way; the other order changes a quarter
        assert (ops.rms_norm(x, (WIDTH,), weight, **{option: 1}) != expected).float().mean() < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_gives_pytorchs_dtypes(dtype, device):
    x = torch.randn(12, WIDTH, device=device).to(dtype)
    with autotune.configure(on_miss="torch", allow_torch=True), torch.autocast(device, torch.bfloat16):
        for name in NAMES:
            arguments, options = arguments_of(name, x)
            theirs = getattr(F, name)(x, *arguments, **options)
            assert_close(getattr(ops, name)(x, *arguments, **options), theirs, rtol=2e-2, atol=2e-2)
            if "norm" in name:
                out, total = getattr(ops, f"add_{name}")(x, torch.zeros_like(x), *arguments, **options)
                assert_close((out, total), (theirs, x), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("name", NAMES)
def test_second_derivatives(name):
    def penalty(function):
        out = function(x, *arguments, **options)
        (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    x = torch.randn(12, WIDTH, requires_grad=True)
    arguments, options = arguments_of(name, x)
    assert_close(penalty(getattr(ops, name)), penalty(getattr(F, name)), rtol=1e-3, atol=1e-4)


def test_probabilities_and_their_weights_have_gradients():
    leaves = [each.requires_grad_() for each in (torch.randn(4, 5, 3), torch.rand(4, 5, 3), torch.rand(5))]
    ours, theirs = (each.cross_entropy(*leaves, label_smoothing=0.1) for each in (ops, F))
    assert_close(*((each, *torch.autograd.grad(each, leaves)) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.layer_norm(x, (3,)), "normalized_shape"),
        (lambda x: ops.rms_norm(x, (4,), x), "weight of shape"),
        (lambda x: ops.add_rms_norm(x, x[0], (4,)), "residual of shape"),
        (lambda x: ops.layer_norm(x, (4,), out_dtype=torch.int32), "out_dtype"),
        (lambda x: ops.softmax(x, 2), "Dimension out of range"),
        (lambda x: ops.softmax(x.long(), 1), "floats"),
        (lambda x: ops.cross_entropy(x, x[0].long()), "target of shape"),
        (lambda x: ops.cross_entropy(x, x[:, 0].int()), "int64"),
        (lambda x: ops.cross_entropy(x, x, reduction="max"), "reduction"),
        (lambda x: ops.cross_entropy(x, x, label_smoothing=2), "label_smoothing"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        call(torch.ones(3, 4))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps).permute(
            0, 3, 1, 2
        )


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, ChannelNorm])
def test_patched_layers_run_the_kernels(kind, device):
    layer = kind(WIDTH, device=device, **({} if kind is nn.RMSNorm else {"bias": False}))
    nn.init.normal_(layer.weight)
    x = torch.randn(12, WIDTH, device=device)
    x = x[:, :, None, None] if kind is ChannelNorm else x
    patched = autotune.patch(copy.deepcopy(layer))
    out, sources = served_by(lambda: patched(x))
    assert sources == {"default": 1}
    assert_close(out, layer(x))


def test_tileops_rows_and_classes(tmp_path):
    (path := tmp_path / "norm.yaml").write_text("""
FusedAddRMSNormFwdOp:
  signature:
    forall: {B: Shape, N: Dim, T: "DType[float16 | bfloat16]"}
    params: {eps: {type: float, default: 1.0e-6}}
    inputs: {x: {dtype: T, shape: "[*B, N]"}, residual: {dtype: T, shape: "[*B, N]"}, weight: {dtype: T, shape: "[N]"}}
  workloads:
  - {B: [2, 7], N: 64, dtype_cases: [{T: bfloat16}]}
RMSNormFwdOp:
  signature:
    forall: {B: Shape, T: "DType[float16 | bfloat16]"}
    params: {normalized_shape: {type: "list[int]"}, eps: {type: "float | None", default: null}}
    inputs:
      x: {dtype: T, shape: "[*B, *normalized_shape]"}
      weight: {dtype: T, shape: "[*normalized_shape]", optional: true}
  workloads:
  - {B: [2, 7], normalized_shape: [64], dtype_cases: [{T: bfloat16}]}
""")
    x = torch.randn(2, 7, 64).bfloat16()
    called = [
        workload_of(ops.add_rms_norm, x, x, (64,), x[0, 0], 1e-6),
        workload_of(ops.rms_norm, x, (64,), None, 1e-6),
    ]
    assert [entry.workload for entry in load(path, H100).entries] == called
    with autotune.configure(on_miss="torch", allow_torch=True):
        assert_close(ops.FusedAddRMSNormFwdOp()(x, x, x[0, 0]), (F.rms_norm(x + x, (64,), x[0, 0], 1e-6), x + x))
        assert_close(ops.LayerNormFwdOp((7, 64))(x), F.layer_norm(x, (7, 64)))
        assert_close(ops.LogSoftmaxFwdOp(dim=1)(x), F.log_softmax(x, 1))


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_gives_the_same_gradient_in_place_of_a_backward_kernel(name, device, tmp_path):
    """As it does while that kernel is built. A recording runs our backward pass, with PyTorch serving each op."""
    x = torch.randn(12, WIDTH, device=device)
    with autotune.record(tmp_path / "calls.yaml"):
        ours = with_gradient(getattr(ops, name), name, x)
    assert f"{name}_backward" in (tmp_path / "calls.yaml").read_text()
    assert_close(ours, with_gradient(getattr(F, name), name, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_check_sees_one_lost_probability_in_a_wide_row(dtype):
    function, logits = cross_entropy_backward, torch.empty(4, 50257, dtype=dtype)
    one, per_row = torch.empty(()), torch.empty(4)
    workload = workload_of(function, one, logits, per_row.long(), None, per_row, per_row, one)
    checker = Checker(Task.of(function.definition, workload, choose("cpu"), Path(), None, timeout=30))

    def check_with(lost):
        def kernel(*arguments):
            return (function.definition.reference(*arguments).index_fill_(1, torch.tensor(lost, dtype=int), 0),)

        for case in checker.make_cases(checker.recipes):
            check(case, lambda _: kernel, checker.tolerances, logits.device, 0xFF)

    check_with(lost=[])
    with pytest.raises(WrongResultError):
        check_with(lost=[50255])


def test_a_cpu_rounds_every_float16_sum_as_pytorch_does():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(-1, 64)
    for other in every.roll(1), every.roll(3073), every[torch.randperm(len(every))]:
        assert_close(ops.add_rms_norm(every, other, (64,))[1], every + other, rtol=0, atol=0, equal_nan=True)
