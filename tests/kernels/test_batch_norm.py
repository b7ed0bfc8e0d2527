"""`ops.batch_norm` as users call it, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import served_by, workload_of
from torch.testing import assert_close

import autotune
from autotune import ops

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
SHAPE = (4, 6, 5, 9)


def make(shape, device, dtype=torch.float32):
    """x, running_mean, running_var, weight, bias"""
    running_mean, weight, bias = (torch.randn(shape[1], device=device) for _ in range(3))
    x = (2 * torch.randn(shape, device=device) + 1).to(dtype)
    return [x, running_mean, torch.rand(shape[1], device=device) + 0.5, weight, bias]


def run(function, tensors, gradient, **options):
    """The output, the running statistics and the gradients."""
    leaves = [tensor.requires_grad_() for tensor in (tensors[0], *tensors[3:]) if tensor is not None]
    y = function(*tensors, **options)
    return [y, *tensors[1:3], *torch.autograd.grad(y, leaves, gradient.to(y.dtype))]


def assert_like_torch(tensors, gradient=None, function=ops.batch_norm, **options):
    gradient = torch.randn_like(tensors[0]) if gradient is None else gradient
    # On the CPU, since cuDNN fails on six dimensions, and on a bias with no weight.
    exact = [None if tensor is None else tensor.detach().cpu().double() for tensor in tensors]
    actual, served = served_by(lambda: run(function, tensors, gradient, **options))
    assert served == {"default": 2}
    assert actual[0].dtype == tensors[0].dtype
    tolerance = TOLERANCE[tensors[0].dtype]
    expected = run(F.batch_norm, exact, gradient.cpu(), **options)
    assert_close(actual, expected, check_dtype=False, check_device=False, rtol=tolerance, atol=tolerance)
    return actual


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(SHAPE, torch.float32), ((33, 17), torch.float16), ((2, 3, 4, 5, 2, 3), torch.bfloat16)],
    ids=str,
)
def test_forward_and_backward(shape, dtype, training, device):
    assert_like_torch(make(shape, device, dtype), training=training)


@pytest.mark.parametrize("absent", [(3,), (1, 2, 4)], ids=["weight", "statistics-and-bias"])
def test_optional_tensors(absent, device):
    assert_like_torch(
        [None if index in absent else each for index, each in enumerate(make(SHAPE, device))], training=True
    )


def test_a_model_in_half_precision(device):
    actual = assert_like_torch([tensor.half() for tensor in make(SHAPE, device)], training=True)
    assert {tensor.dtype for tensor in actual} == {torch.float16}


VIEWS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


def test_views_give_right_results(device):
    for name, view in VIEWS.items():
        tensors = make(SHAPE, device)
        tensors[0] = view(tensors[0])
        tensors[1] = torch.stack([tensors[1], tensors[1]], 1)[:, 1]  # a strided tensor that is updated in place
        y = assert_like_torch(tensors, view(torch.randn(SHAPE, device=device)), training=True)[0]
        layout = torch.channels_last if name == "channels_last" else torch.contiguous_format
        assert y.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("training", [True, False])
def test_channels_last_is_read_in_place(training, device):
    x, *rest = make(SHAPE, device)
    x = VIEWS["channels_last"](x)
    y, _, _, grad_x, *_ = assert_like_torch([x, *rest], torch.randn_like(x), training=training)
    assert y.stride() == grad_x.stride() == x.stride()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.autograd.grad(ops.batch_norm(x, *rest, training), x, y.detach())
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profiler.events()}


def test_a_gradient_may_have_another_layout_than_the_input(device):
    for input_view, gradient_view in (
        ("channels_last", "transposed"),
        ("channels_last", "expanded"),
        ("sliced", "channels_last"),
    ):
        x, *rest = make(SHAPE, device)
        assert_like_torch([VIEWS[input_view](x), *rest], VIEWS[gradient_view](torch.randn_like(x)), training=True)


@pytest.mark.parametrize("shape", [SHAPE, (1, 6, 5, 9), (4, 6, 1, 9), (4, 6, 5, 1), (2, 3, 4, 5, 6)], ids=str)
def test_outputs_have_the_strides_that_torch_gives(shape):
    last = torch.randn(shape).to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)
    for x in (last, last.contiguous(), last[:, :2], last[..., ::2], last.contiguous().transpose(2, 3)):
        declared = ops.batch_norm.definition.output_specs(workload_of(ops.batch_norm, x, None, None, training=True))
        assert declared["out"].element_strides == F.batch_norm(x, None, None, training=True).stride()


def test_the_variance_holds_on_hard_data(device):
    x = torch.randn(8, 6, 40, 40, device=device)
    x[:, 0] += 1e4
    x[:, 1] = 1e4 + 0.1
    x[0, 2, 0, 0], x[3, 3, 17, 5], x[-1, 4, -1, -1], x[0, 5] = 1e6, -1e6, 1e6, 1e4
    mean, variance = torch.zeros(6, device=device), torch.ones(6, device=device)
    y = ops.batch_norm(x, mean, variance, training=True, momentum=1.0)
    assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=2e-5, atol=1e-12)
    assert_close(mean.double(), x.double().mean((0, 2, 3)), rtol=2e-5, atol=1e-6)
    assert_close(y.double(), F.batch_norm(x.double(), None, None, training=True), rtol=2e-5, atol=2e-5)
    assert not y[:, 1].any()


def test_nan_and_infinity_spoil_only_their_channel(device):
    x, *rest = make(SHAPE, device)
    x[1, 2, 3, 4], x[0, 4, 0, 0] = float("nan"), float("inf")
    spoiled = ops.batch_norm(x, *rest, training=True).isnan().all(0).flatten(1).all(1)
    assert spoiled.tolist() == [False, False, True, False, True, False]
    assert rest[1].isnan().tolist() == spoiled.tolist()


def test_results_are_bit_identical_from_run_to_run(device):
    tensors, gradient = make((16, 8, 96, 96), device), torch.randn(16, 8, 96, 96, device=device)
    first, *others = (
        run(ops.batch_norm, [each.clone() for each in tensors], gradient, training=True) for _ in range(5)
    )
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


def test_momentum_and_eps_build_nothing(device, cache):
    assert_like_torch(make(SHAPE, device), training=True)
    built = set(cache.glob("binaries/*"))
    assert_like_torch(make(SHAPE, device), training=True, momentum=0.7, eps=0.5)
    assert_like_torch(make(SHAPE, device), training=True, momentum=1, eps=1)
    assert set(cache.glob("binaries/*")) == built


def test_two_forward_calls_before_one_backward(device):
    x, mean, variance, weight, bias = make(SHAPE, device)
    weight.requires_grad_()
    loss = sum(ops.batch_norm(each, mean, variance, weight, bias, True).square().sum() for each in (x, 3 * x))
    expected = sum(F.batch_norm(each, None, None, weight, bias, True).square().sum() for each in (x, 3 * x))
    assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight), rtol=1e-4, atol=1e-3)


def test_only_training_marks_the_running_statistics_as_changed(device):
    tensors = make(SHAPE, device)
    before = tensors[1]._version
    ops.batch_norm(*tensors)
    assert tensors[1]._version == before
    ops.batch_norm(*tensors, training=True)
    assert tensors[1]._version > before


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3), (2, 3, 0)])
@pytest.mark.parametrize("training", [True, False])
def test_an_empty_input_may_have_any_shape(shape, training):
    results = []
    for function in (ops.batch_norm, torch.nn.functional.batch_norm):
        x, weight, bias = (torch.ones(size, requires_grad=True) for size in (shape, 3, 3))
        statistics = torch.zeros(3), torch.ones(3)
        y = function(x, *statistics, weight, bias, training)
        results.append((y, statistics, torch.autograd.grad(y.sum(), (x, weight, bias))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [True, False])
def test_under_torch_compile(training, device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" or training else "aot_eager"
    compiled = torch.compile(
        lambda *tensors, **options: ops.batch_norm(*tensors, **options), fullgraph=True, backend=backend
    )
    assert_like_torch(make(SHAPE, device), function=compiled, training=training)
    # A second size and momentum make both dynamic.
    assert_like_torch(make((7, *SHAPE[1:]), device), function=compiled, training=training, momentum=0.3)


def test_tileops_classes(device):
    x, mean, variance, weight, bias = make(SHAPE, device)
    assert_close(ops.BatchNormFwdOp()(x, mean, variance, weight, bias), F.batch_norm(x, mean, variance, weight, bias))
    gradient = torch.randn_like(x)
    expected = run(
        F.batch_norm,
        [x.clone(), mean.clone(), variance.clone(), weight.clone(), bias.clone()],
        gradient,
        training=True,
        momentum=0.4,
    )
    y = ops.BatchNormFwdOp(training=True, momentum=0.4)(x, mean, variance, weight, bias)
    batch_variance, batch_mean = torch.var_mean(x, (0, 2, 3), correction=0)
    gradients = ops.BatchNormBwdOp()(gradient, x, weight, batch_mean, (batch_variance + 1e-5).rsqrt())
    assert_close([y, mean, variance, *gradients], expected, rtol=1e-4, atol=1e-4)


def test_an_empty_batch(device):
    tensors = make((0, 3, 4), device)
    before = tensors[1].clone()
    y, mean, _, grad_x, grad_weight, _ = run(
        ops.batch_norm, tensors, torch.empty(0, 3, 4, device=device), training=True
    )
    assert y.shape == grad_x.shape == (0, 3, 4)
    assert torch.equal(mean, before)
    assert grad_weight.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("index", "value", "training", "message"),
    [
        (0, torch.ones(1, 6, 1), True, "more than 1 value per channel"),
        (0, torch.ones(6), False, r"shape \(N, C, ...\)"),
        (0, torch.ones(2, 6, dtype=torch.int32), False, "floating-point"),
        (0, None, False, "input must be a tensor"),
        (1, torch.ones(5), False, "running_mean should contain 6 elements"),
        (1, None, True, "both be None"),
        (3, torch.ones(7), True, "weight should contain 6 elements"),
        (3, torch.ones(6, dtype=torch.float64), True, "weight is float64"),
        (3, [1.0] * 6, True, "weight must be a tensor"),
        (4, torch.ones(6, device="meta"), True, "bias is on meta"),
    ],
)
def test_what_torch_rejects(index, value, training, message, device):
    tensors = make(SHAPE, device)
    tensors[index] = value.to(device) if isinstance(value, torch.Tensor) and not value.is_meta else value
    with pytest.raises(autotune.ArgumentError, match=message):
        ops.batch_norm(*tensors, training=training)


def test_a_bad_eps_is_refused_on_a_warm_call_too():
    tensors = make(SHAPE, "cpu")
    ops.batch_norm(*tensors, training=True)
    with pytest.raises(autotune.ArgumentError, match=r"eps must be positive in training, not 0\.0"):
        ops.batch_norm(*tensors, training=True, eps=0.0)


def test_inference_needs_running_statistics():
    with pytest.raises(autotune.ArgumentError, match="must be defined in evaluation mode"):
        ops.batch_norm(torch.ones(2, 3), None, None)


def test_float64_is_left_to_torch(device):
    tensors = [tensor.double() for tensor in make(SHAPE, device)]
    with pytest.raises(autotune.UnsupportedError, match=r"no .* template covers .*float64"):
        ops.batch_norm(*tensors)
    with autotune.configure(allow_torch=True):
        y, served = served_by(lambda: ops.batch_norm(*tensors))
    assert served == {"torch": 1}
    assert torch.equal(y, F.batch_norm(*tensors))
