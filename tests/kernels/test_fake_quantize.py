"""Fake quantization beside PyTorch's. Most tests have one shape and one range, and so share their builds."""

import math
import random
from functools import partial

import pytest
import torch
from calls.fake_quantize import EXACT, FORMS, call_of, drawn_call
from conformance import check_all, laid_out, prebuild
from helpers import served_by
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.commands.cache.binary_files import binaries_in

SHAPE, LIMITS = (5, 3, 67), (-8, 7)
SCALE, ZERO_POINT = torch.tensor([0.25, 0.1, 2.0]), torch.tensor([3.0, -2.5, 0.0])
BY_CHANNEL = SCALE[:, None]


def calls_on(x, scale=SCALE, zero_point=ZERO_POINT, forms=FORMS):
    return [call_of(form, x, scale, zero_point, LIMITS) for form in forms]


def typical(device):
    return (8 * BY_CHANNEL * torch.randn(SHAPE)).to(device)


def repeated(values):
    return values.repeat(math.prod(SHAPE))[: math.prod(SHAPE)].view(SHAPE)


def assert_same_bits(calls, device):
    """Of the result and of the input's gradient, so the signs of zeros count."""
    check_all(calls, device)
    for call in calls:
        (result, gradients), (expected, wanted) = call.run(call.ours), call.run(call.theirs)
        for ours, theirs in ((result, expected), (gradients[0], wanted[0])):
            assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32)), str(call)


def test_ties_and_their_neighbours_round_as_in_pytorch(device):
    halves = (repeated(torch.arange(-26, 27) / 2) * BY_CHANNEL).to(device)
    inputs = [halves, *(halves.nextafter(torch.full_like(halves, end)) for end in (-math.inf, math.inf))]
    assert_same_bits([call for x in inputs for call in calls_on(x)], device)


def test_ties_go_to_even_and_both_ends_clamp(device):
    x = repeated(torch.tensor([-9.0, -2.875, -2.625, -0.125, 0.125, 0.375, 1.125, 1.25])).to(device).requires_grad_()
    y = ops.fake_quantize_per_tensor_affine(x, 0.25, 3, *LIMITS)
    y.backward(torch.ones_like(y))
    assert y.flatten()[:8].tolist() == [-2.75, -2.75, -2.5, 0, 0, 0.5, 1, 1]
    assert x.grad.flatten()[:8].tolist() == [0, 0, 1, 1, 1, 1, 1, 0]


def test_special_values(device):
    sizes = torch.tensor([0, 1e-42, 2**31, 2**60, 2**61, 2**64, 3e38, math.inf, math.nan, 0.3])
    x = repeated(torch.cat([sizes, -sizes])).to(device)
    assert_same_bits([call for shift in range(3) for call in calls_on(x, SCALE, ZERO_POINT.roll(shift))], device)


@pytest.mark.parametrize("scale", [0, -0.1, 1e-42, math.inf, math.nan])
def test_degenerate_scales(scale, device):
    check_all(calls_on(typical(device), torch.full((3,), float(scale))), device)


@pytest.mark.parametrize("zero_point", [-20, -3.7, -0.3, 0.5, 1.5, 20])
def test_a_learned_zero_point_is_rounded_and_clamped(zero_point, device):
    forms = ["learnable", "learnable channels"]
    assert_same_bits(calls_on(typical(device), SCALE, torch.full((3,), float(zero_point)), forms), device)


def test_a_gradient_that_is_not_finite_shows_where_the_input_was_clamped(device):
    gradient = repeated(torch.tensor([1, math.inf, math.nan, -1])).to(device)
    for call in calls_on(typical(device)):
        ours, theirs = (
            torch.autograd.grad(function(*call.arguments), call.arguments[0], gradient)
            for function in (call.ours, call.theirs)
        )
        assert_close(ours, theirs, equal_nan=True, **EXACT)


def test_the_mask_follows_the_inputs_layout(device):
    x = typical(device)
    inputs = [x.permute(2, 0, 1).contiguous().permute(1, 2, 0), x[:1].expand(SHAPE), laid_out(x, "unaligned", None)]
    check_all([call for each in inputs for call in calls_on(each, forms=["channels"])], device)


def test_a_fixed_op_saves_a_bit_for_each_element(device):
    for call in calls_on(typical(device), forms=["numbers", "tensors", "channels"]):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            result = call.ours(*call.arguments)
        assert [each.nbytes for each in saved] == [math.ceil(result.numel() / 8)]


def test_cpu_threads_share_the_work(cache):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        forms, rng = ["channels", "learnable channels"], random.Random(0)
        check_all([drawn_call(form, (37, 41, 43), torch.float32, rng, "cpu") for form in forms], "cpu")
    finally:
        torch.set_num_threads(threads)
    sources = [each.binary.source for each in binaries_in(cache)]
    assert ["omp parallel" in each for each in sources] == [True] * 4


def test_empty_inputs(device):
    for call in calls_on(torch.empty(0, 3, 4, device=device)):
        result, (gradient, *sums) = call.run(call.ours)
        assert result.shape == gradient.shape == (0, 3, 4)
        assert not any(each.any() for each in sums)  # PyTorch returns the parameters themselves


def test_a_number_and_a_tensor_can_be_mixed(device):
    x, scale, zero_point = typical(device), SCALE[0].to(device), ZERO_POINT[0].int().to(device)
    expected = torch.fake_quantize_per_tensor_affine(x, 0.25, 3, *LIMITS)
    assert torch.equal(ops.fake_quantize_per_tensor_affine(x, scale, 3, *LIMITS), expected)
    assert torch.equal(ops.fake_quantize_per_tensor_affine(x, 0.25, zero_point, *LIMITS), expected)


def test_a_new_scale_or_zero_point_needs_no_new_plan(device):
    x, plans = typical(device), ops.fake_quantize_per_tensor_affine.dispatcher.plans
    ops.fake_quantize_per_tensor_affine(x, 0.5, 0, *LIMITS)
    count = len(plans)
    for arguments in ((0.3, -8), (1e-3, 7)):
        expected = torch.fake_quantize_per_tensor_affine(x, *arguments, *LIMITS)
        assert torch.equal(ops.fake_quantize_per_tensor_affine(x, *arguments, *LIMITS), expected)
    assert len(plans) == count


def test_a_fixed_op_has_a_second_derivative_in_its_gradient(device):
    (call,) = calls_on(typical(device), forms=["numbers"])
    outer = torch.randn(SHAPE, device=device, requires_grad=True)

    def second(function):
        (gradient,) = torch.autograd.grad(function(*call.arguments), call.arguments[0], outer, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), outer)

    assert_close(second(call.ours), second(call.theirs), **EXACT)


X, ONE, THREE = torch.zeros(SHAPE), torch.ones(1), torch.ones(3)


@pytest.mark.parametrize(
    ("form", "arguments", "message"),
    [
        ("numbers", (X, 0.1, 8, *LIMITS), "an integer from -8 to 7, not 8"),
        ("numbers", (X, 0.1, 0.5, *LIMITS), "an integer from -8 to 7, not 0.5"),
        ("numbers", (X, 0.1, None, *LIMITS), "zero_point must be int"),
        ("numbers", (X, 0.1, 0, 7, -8), "quant_min should be at most quant_max"),
        ("numbers", (X.int(), 0.1, 0, *LIMITS), "floating-point input"),
        ("tensors", (X, THREE, ONE.int(), *LIMITS), "scale should have one element"),
        ("tensors", (X, ONE.clone().requires_grad_(), ONE.int(), *LIMITS), "use the learnable op"),
        ("channels", (X, THREE, THREE.int(), -1, *LIMITS), "axis must be at least 0"),
        ("channels", (X, THREE, THREE.int(), 3, *LIMITS), "below the input's 3 dimensions"),
        ("channels", (X, THREE, THREE.int(), 0, *LIMITS), r"scale should have the shape \[5\]"),
        ("channels", (X, THREE.half(), THREE.int(), 1, *LIMITS), "float32 or bfloat16"),
        ("channels", (X, THREE, THREE.long(), 1, *LIMITS), "int32, float32 or float16"),
        ("channels", (X, THREE, torch.tensor([0, 0, 8]).int(), 1, *LIMITS), "between quant_min and quant_max"),
        ("learnable", (X, ONE[0], ONE, *LIMITS), r"scale should have the shape \[1\]"),
        ("learnable channels", (X, THREE, ONE, 1, *LIMITS), r"zero_point should have the shape \[3\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_pytorch_refuses_is_refused(form, arguments, message):
    ours, theirs = FORMS[form]
    with pytest.raises((RuntimeError, TypeError, IndexError)):
        theirs(*arguments)
    with pytest.raises(autotune.ArgumentError, match=message):
        ours(*arguments)


def test_learning_needs_a_range_that_includes_zero():
    call = call_of("learnable", X, SCALE, ZERO_POINT, (1, 7))
    with pytest.raises(autotune.ArgumentError, match="a range that includes 0"):
        call.run(call.ours)


def test_pytorch_serves_what_no_template_covers(device):
    x = typical(device)
    calls = [*calls_on(x.double(), forms=["tensors"]), call_of("numbers", x, SCALE, ZERO_POINT, (-(2**31), 2**31 - 1))]
    for call in calls:
        with pytest.raises(autotune.UnsupportedError):
            call.check()
        with autotune.configure(allow_torch=True):
            call.check()
            assert served_by(partial(call.run, call.ours))[1] == {"torch": 1}


def test_autocast_gives_pytorchs_dtypes(device):
    with torch.autocast(device, torch.bfloat16), autotune.configure(on_miss="torch", allow_torch=True):
        for call in calls_on(typical(device).bfloat16()):
            assert call.ours(*call.arguments).dtype == call.theirs(*call.arguments).dtype, str(call)


@pytest.mark.parametrize("form", FORMS)
def test_under_torch_compile(form, device):
    """The second call makes the sizes, the strides and the numbers dynamic."""
    torch.compiler.reset()
    x, ours = typical(device), FORMS[form][0]
    calls = calls_on(x, forms=[form])
    if form in ("numbers", "channels"):
        permuted = x.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        calls += calls_on(permuted if form == "channels" else x[:4], SCALE.flip(0), ZERO_POINT.flip(0), [form])
    prebuild(lambda: [call.run(ours) for call in calls], device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *arguments: ours(*arguments), fullgraph=True, backend=backend)
    for call in calls:
        call.ours = compiled
        assert set(served_by(call.check)[1]) == {"default"}
