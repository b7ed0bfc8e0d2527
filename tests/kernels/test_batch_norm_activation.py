"""`ops.batch_norm_activation`, against the separate ops of PyTorch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conformance import prebuild
from helpers import served_by
from torch.testing import assert_close

import autotune
from autotune import ops

SHAPE = (4, 6, 5, 9)
FUNCTIONS = {
    "relu6": F.relu6,
    "clamp6": lambda x: x.clamp(0, 6),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def unfused(*tensors, training, activation, residual=None, **options):
    y = F.batch_norm(*tensors, training, **options)
    return FUNCTIONS[activation](y if residual is None else y + residual)


def make(device, layout=torch.contiguous_format, residual=True):
    """x, running_mean, running_var, weight, bias, residual. The results reach past -3 and 6."""
    x, added = (torch.randn(SHAPE, device=device).to(memory_format=layout) for _ in range(2))
    mean, weight, bias = (torch.randn(SHAPE[1], device=device) for _ in range(3))
    return [x, mean, torch.rand(SHAPE[1], device=device) + 0.5, 4 * weight, bias, added if residual else None]


def run(function, tensors, gradient, between=lambda tensors, y: None, order=1, **options):
    leaves = [tensor.requires_grad_() for tensor in (tensors[0], *tensors[3:]) if tensor is not None]
    y = function(*tensors[:5], residual=tensors[5], **options)
    between(tensors, y)
    gradients = torch.autograd.grad(y, leaves, gradient.to(y.dtype), create_graph=order == 2)
    if order == 2:
        gradients = torch.autograd.grad(sum(each.square().mean() for each in gradients), leaves)
    return [y, *tensors[1:3], *gradients]


def assert_like_torch(tensors, function=ops.batch_norm_activation, **options):
    """Gives what served the calls."""
    exact, gradient = [None if each is None else each.double() for each in tensors], torch.randn_like(tensors[0])
    actual, served = served_by(lambda: run(function, tensors, gradient, **options))
    assert_close(actual, run(unfused, exact, gradient, **options), check_dtype=False, rtol=2e-4, atol=2e-4)
    assert actual[0].stride() == tensors[0].stride()
    return served


@pytest.mark.parametrize(
    ("activation", "layout", "residual", "training"),
    [
        ("silu", torch.contiguous_format, True, True),
        ("gelu", torch.channels_last, False, True),
        ("relu6", torch.channels_last, True, False),
    ],
    ids=str,
)
def test_forward_and_backward(activation, layout, residual, training, device):
    for _ in range(3):  # later calls take the native path, and replay the backward pass
        served = assert_like_torch(make(device, layout, residual), activation=activation, training=training)
        assert served == {"default": 2}


def test_every_curve_with_its_kinks_and_extremes(device):
    """The batch norm is the identity here, so that the activations get exactly these values."""
    kinks = torch.tensor([-3.0, 0, 3, 6])
    extremes = torch.tensor([1e-30, 20, 87, 89, 104, 1e4, 1e12, torch.inf, torch.nan])
    values = [torch.linspace(-12, 12, 2001), kinks, kinks + 1e-6, kinks - 1e-6, extremes, -extremes]
    x = torch.cat(values).view(1, 1, -1).to(device).requires_grad_()
    statistics = torch.zeros(1, device=device), torch.ones(1, device=device)

    def with_slope(function, x):
        y = function(x)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    def ours():
        call = partial(ops.batch_norm_activation, running_mean=statistics[0], running_var=statistics[1], eps=0.0)
        return {name: with_slope(partial(call, activation=name), x) for name in FUNCTIONS}

    def theirs(function):
        """One at a time at the extremes, where PyTorch's vectorised loops differ from its plain ones and its CUDA."""
        parts = x.detach().cpu().double().flatten().split([x.numel() - 18, *[1] * 18])
        results = zip(*(with_slope(function, part.requires_grad_()) for part in parts), strict=True)
        return tuple(torch.cat(each).view(x.shape).to(x) for each in results)

    prebuild(ours, device)
    expected = {name: theirs(function) for name, function in FUNCTIONS.items()}
    assert_close(ours(), expected, rtol=5e-6, atol=5e-6, equal_nan=True)


def change_what_pytorch_lets_change(tensors, y):
    with torch.no_grad():
        for tensor in (tensors[4], y):
            tensor.add_(1)
        F.batch_norm(3 * tensors[0] + 1, *tensors[1:3], training=True, momentum=0.5)


@pytest.mark.parametrize(
    ("activation", "layout", "training"),
    [("silu", torch.contiguous_format, True), ("relu6", torch.channels_last, False)],
    ids=str,
)
def test_changes_between_the_passes_and_second_derivatives(activation, layout, training, device):
    options = {"activation": activation, "training": training}
    assert_like_torch(make(device, layout), between=change_what_pytorch_lets_change, **options)
    assert_like_torch(make(device, layout), order=2, **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_pytorch_can_serve_either_pass(activation, training, tmp_path):
    with autotune.configure(on_miss="torch", allow_torch=True):
        assert assert_like_torch(make("cpu"), activation=activation, training=training) == {"torch": 1}
        with autotune.record(tmp_path / "calls.yaml"):  # which runs the backward op too
            assert assert_like_torch(make("cpu"), activation=activation, training=training) == {"torch": 2}


def test_under_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors, **more: ops.batch_norm_activation(*tensors, **more), fullgraph=True, backend="aot_eager"
    )
    assert assert_like_torch(make(device), compiled, activation="silu", training=True) == {"default": 2}


def test_of_the_large_tensors_only_its_inputs_are_saved(device):
    x, *rest, residual = make(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops.batch_norm_activation(x.requires_grad_(), *rest, True, activation="silu", residual=residual)
    assert {each.data_ptr() for each in saved if each.shape == x.shape} == {x.data_ptr(), residual.data_ptr()}


def test_an_empty_batch():
    tensors = make("cpu")
    tensors[0], tensors[5] = torch.empty(2, 0, *SHAPE[1:])
    results = run(ops.batch_norm_activation, tensors, tensors[0].clone(), training=True)
    assert [each.abs().sum().item() for each in results[3:]] == [0] * 4


@pytest.mark.parametrize(("name", "message"), [("swish", "one of relu6, .*not 'swish'"), ("relu", "batch_norm_relu")])
def test_an_unknown_activation(name, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        ops.batch_norm_activation(*make("cpu")[:5], activation=name)
