"""`ops.batch_norm_relu`, against the separate ops of PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import served_by
from torch.testing import assert_close

import autotune
from autotune import ops

SHAPE = (4, 6, 5, 9)


def unfused(*tensors, training, residual):
    y = F.batch_norm(*tensors, training)
    return (y if residual is None else y + residual).relu()


def make(device, layout=torch.contiguous_format, residual=True):
    """x, running_mean, running_var, weight, bias, residual. Some weights are negative."""
    x, added = (torch.randn(SHAPE, device=device).to(memory_format=layout) for _ in range(2))
    mean, weight, bias = (torch.randn(SHAPE[1], device=device) for _ in range(3))
    return [x, mean, torch.rand(SHAPE[1], device=device) + 0.5, weight, bias, added if residual else None]


def run(function, tensors, gradient, training):
    leaves = [tensor.requires_grad_() for tensor in (tensors[0], *tensors[3:]) if tensor is not None]
    y = function(*tensors[:5], training=training, residual=tensors[5])
    return [y, *tensors[1:3], *torch.autograd.grad(y, leaves, gradient.to(y.dtype))]


def assert_like_torch(tensors, training, function=ops.batch_norm_relu):
    exact, gradient = [None if each is None else each.double() for each in tensors], torch.randn_like(tensors[0])
    actual, served = served_by(lambda: run(function, tensors, gradient, training))
    assert served == {"default": 2}
    assert_close(
        actual, run(unfused, exact, gradient, training), check_dtype=False, rtol=1e-4, atol=1e-4, equal_nan=True
    )
    assert actual[0].stride() == actual[3].stride() == tensors[0].stride()


@pytest.mark.parametrize(
    ("layout", "residual", "training"),
    [
        (torch.contiguous_format, False, True),
        (torch.contiguous_format, True, True),
        (torch.channels_last, False, True),
        (torch.channels_last, True, False),
    ],
    ids=str,
)
def test_forward_and_backward(layout, residual, training, device):
    assert_like_torch(make(device, layout, residual), training)


def test_the_residual_may_have_another_layout(device):
    assert_like_torch([*make(device)[:5], make(device, torch.channels_last)[5]], True)


@pytest.mark.parametrize("residual", [False, True])
def test_a_channel_of_zeros_has_no_gradient_and_nan_is_kept(residual, device):
    tensors = make(device, residual=residual)
    tensors[3][1] = tensors[4][1] = 0  # as the last batch norm of a residual block often starts
    tensors[0][0, 2, 0, 0] = float("nan")
    assert_like_torch(tensors, True)


def test_under_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *tensors, **more: ops.batch_norm_relu(*tensors, **more), fullgraph=True, backend="aot_eager"
    )
    for residual in (False, True):
        assert_like_torch(make(device, residual=residual), True, compiled)


def test_the_residual_is_not_kept_for_backward(device):
    x, *rest, residual = make(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = ops.batch_norm_relu(x.requires_grad_(), *rest, True, residual=residual)
    assert {each.data_ptr() for each in saved if each.shape == x.shape} == {x.data_ptr(), y.data_ptr()}


def test_a_residual_is_never_broadcast():
    *tensors, residual = make("cpu")
    with pytest.raises(autotune.ArgumentError, match=r"residual is float32\[1, 6, 5, 9\], but the input"):
        ops.batch_norm_relu(*tensors, residual=residual[:1])
