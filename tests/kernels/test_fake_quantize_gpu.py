"""Fake quantization at full size, and without waiting for the card."""

import random

import pytest
import torch
from calls.fake_quantize import FORMS, call_of, drawn_call
from conformance import check_all
from torch.testing import assert_close

import autotune
from autotune.runtime import build_limit as allowance
from autotune.timing.timer import waits_for_device

pytestmark = pytest.mark.gpu


def both_directions(function, arguments, gradient):
    result = function(*arguments)
    leaves = [each for each in arguments if torch.is_tensor(each) and each.requires_grad]
    return result.detach(), *torch.autograd.grad(result, leaves, gradient)


def small_calls():
    rng = random.Random(0)
    return [drawn_call(form, (16, 24, 400), torch.float32, rng, "cuda") for form in FORMS]


def test_no_call_waits_for_the_card():
    check_all(calls := small_calls(), "cuda")
    for call in calls:
        gradient = torch.randn_like(call.arguments[0])
        assert not waits_for_device(lambda: both_directions(call.ours, call.arguments, gradient)), str(call)  # noqa: B023


def test_a_captured_call_reads_its_parameters_when_it_is_replayed():
    check_all(calls := small_calls(), "cuda")
    with torch.no_grad():
        for call in calls[1:]:  # the first has numbers
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = call.ours(*call.arguments)
            call.arguments[1].mul_(1.5)
            graph.replay()
            assert torch.equal(result, call.theirs(*call.arguments)), str(call)


def test_sums_are_the_same_in_every_run():
    for call in small_calls()[-2:]:
        first, *others = (call.run(call.ours) for _ in range(5))
        assert_close(others, [first] * 4, rtol=0, atol=0)


def test_the_largest_benchmark_shape():
    x, scale, zero_point = torch.randn(1, 32, 1024, 1024, device="cuda"), torch.rand(32) / 64 + 0.005, torch.rand(32)
    check_all([call_of(form, x, scale, 255 * zero_point, (0, 255)) for form in FORMS], "cuda")


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@pytest.mark.parametrize(
    ("form", "shape", "strategy"),
    [
        ("numbers", (33, 2, 2**25 + 1), "flat"),
        ("channels", (33, 8, 2**23), "flat"),
        ("channels", (33, 8, 2**23 + 1), "generic"),
        ("learnable channels", (33, 8, 2**23), "flat"),  # its backward pass is by planes
        ("learnable channels", (2**21 + 3, 1032), "flat"),  # by columns
        ("learnable channels", (2**21 + 5, 1032), "generic"),
    ],
    ids=str,
)
@pytest.mark.huge
def test_past_two_to_the_31_elements(form, shape, strategy, monkeypatch):
    if strategy == "generic":
        monkeypatch.setattr(allowance, "PER_OP", 0)
    x, gradient = (torch.randn(shape, dtype=torch.float16, device="cuda") for _ in range(2))
    assert x.numel() > 2**31
    call = call_of(form, x, torch.rand(shape[1]) / 8 + 0.1, torch.rand(shape[1]) * 15, (0, 15))
    assert autotune.explain(call.ours, *call.arguments).config["strategy"] == strategy
    result, grad_input, *sums = both_directions(call.ours, call.arguments, gradient)
    expected_sums, rows = [0] * len(sums), max(shape[0] // 256, 1)
    for start in range(0, shape[0], rows):  # a part at a time, so that PyTorch's copies and sums stay small
        part = slice(start, start + rows)
        expected = both_directions(call.theirs, (x[part].requires_grad_(), *call.arguments[1:]), gradient[part])
        assert torch.equal(result[part], expected[0])
        assert torch.equal(grad_input[part], expected[1])
        expected_sums = [total + each.double() for total, each in zip(expected_sums, expected[2:], strict=True)]
    assert_close(sums, expected_sums, check_dtype=False, **call.gradient_tolerance)
