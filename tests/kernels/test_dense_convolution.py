"""The CUDA kernels of dense and grouped convolutions: their geometry, and what only a card can show."""

import itertools
import math
import random

import pytest
import torch
from autotune_kernels.convolution.cuda.dense.product import Product, evaluate
from autotune_kernels.convolution.definition import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from autotune_kernels.convolution.problem import problem_of
from conformance import build_together, check_requests
from helpers import A100, H100, request_for, workload_of

from autotune.core.device import choose

DIRECTIONS = ("forward", "input", "weight")
MAIN = (64, 32, 128, 128), (64, 32, 3, 3)
PAST_INT32 = (2100, 16, 256, 256), (16, 16, 3, 3)


def call_of(direction, input_shape, weight_shape, last=False, dtype=torch.float16, device="meta", **options):
    """An op, its tensors and sizes, and its options. Values are small integers, whose sums are exact."""

    def tensor(shape):
        layout = torch.channels_last if last else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout).random_(-2, 3)

    out_shape = torch.conv2d(
        *(torch.empty(each, device="meta") for each in (input_shape, weight_shape)), **options
    ).shape
    if direction == "forward":
        return conv2d, (tensor(input_shape), tensor(weight_shape)), options
    if direction == "input":
        return conv2d_input_gradient, (tensor(out_shape), tensor(weight_shape), input_shape), options
    return conv2d_weight_gradient, (tensor(out_shape), tensor(input_shape), weight_shape), options


def described(call):
    function, arguments, options = call
    return function.definition, workload_of(function, *arguments, **options)


def drawn(direction, count, channels, sizes, **fixed):
    rng = random.Random(0)
    while count:
        groups, ins, outs = rng.choice([1, 1, 2]), rng.choice(channels), rng.choice(channels)
        size, kernel = rng.choices(sizes, k=2), rng.choices([1, 1, 2, 3, 5], k=2)
        choices = {"stride": [1, 1, 1, 2, 3, 4], "padding": [0, 0, 1, 4], "dilation": [1, 1, 2, 4]}
        options = {name: tuple(rng.choices(values, k=2)) for name, values in choices.items()}
        reaches = zip(size, options["padding"], options["dilation"], kernel, strict=True)
        if (groups == 1 or ins > 1) and all(
            each + 2 * pad > spread * (taps - 1) for each, pad, spread, taps in reaches
        ):
            count -= 1
            shapes = (rng.choice([1, 3]), groups * ins, *size), (groups * outs, ins, *kernel)
            yield call_of(direction, *shapes, last=rng.random() < 0.5, groups=groups, **options, **fixed)


def batches(product):
    """The shared coordinates and the limits of each."""
    phases = product.phases.values()
    for group, *own in itertools.product(range(product.extents["group"]), *(range(each.count) for each in phases)):
        coordinates, limits = {"one": 1, "group": group}, {}
        for each, phase in zip(phases, own, strict=True):
            coordinates |= each.coordinates(phase)
            limits |= each.limits(phase)
        yield coordinates, limits


def matrix(product, batch, view, down, across):
    """The offsets of a view's elements, with -1 for those outside the tensor."""
    (coordinates, limits), shape = batch, (product.size(down), product.size(across))
    axes = (*down, *across)
    grids = torch.meshgrid(*(torch.arange(product.extents[axis]) for axis in axes), indexing="ij")
    coordinates = coordinates | {axis: grid.reshape(shape) for axis, grid in zip(axes, grids, strict=True)}
    inside = torch.ones(shape, dtype=torch.bool)
    for form, size in (*view.bounds, *(({axis: 1}, limit) for axis, limit in limits.items() if axis in axes)):
        inside &= torch.as_tensor((evaluate(form, coordinates) >= 0) & (evaluate(form, coordinates) < size))
    return torch.where(inside, evaluate(view.offset, coordinates), -1)


def in_memory(tensor):
    return tensor.as_strided((tensor.numel(),), (1,))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_product_is_the_convolution(direction):
    for call in drawn(direction, 60, [1, 2, 4], [1, 4, 7, 8], dtype=torch.float32, device="cpu"):
        (op, workload), (_, arguments, options) = described(call), call
        product = Product(problem_of(workload))
        stored = {name: in_memory(each) for name, each in zip(product.tensors, arguments[:2], strict=False)}
        spec = product.tensors[product.result.name]
        result = torch.full((spec.numel + 1,), math.nan)
        for batch in batches(product):
            left, right = (
                torch.cat([stored[side.view.name], torch.zeros(1)])[
                    matrix(product, batch, side.view, side.axes, product.depth)
                ]
                for side in (product.left, product.right)
            )
            result[matrix(product, batch, product.result, product.rows, product.columns)] = left @ right.T
        actual = result.as_strided(spec.shape, spec.strides) if spec.strides else result[:-1].view(spec.shape)
        assert torch.equal(actual, op.reference(*arguments, **options)), workload


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_vectors_are_aligned_and_wholly_inside_or_outside(direction):
    widths = set()
    for call in drawn(direction, 80, [1, 2, 4, 8], [1, 4, 6, 8, 16]):
        product = Product(problem_of(described(call)[1]))
        pairs = [(side.view, (side.axes, product.depth)) for side in (product.left, product.right)]
        for view, sides in (*pairs, (product.result, (product.rows, product.columns))):
            for (down, across), batch in itertools.product(itertools.permutations(sides), batches(product)):
                widths.add(width := product.vector(view, across))
                vectors = matrix(product, batch, view, down, across).reshape(-1, width)
                whole = (vectors == vectors[:, :1] // width * width + torch.arange(width)).all(1)
                assert (whole | (vectors == -1).all(1)).all(), product.problem
    assert widths == {1, 2, 4, 8}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_problem_has_a_valid_default(direction, dtype):
    extremes = [PAST_INT32, ((1, 1, 1, 1), (1, 1, 1, 1)), ((1, 1, 2**17, 2**16), (1, 1, 1, 1))]
    calls = [call_of(direction, *shapes, dtype=dtype) for shapes in extremes]
    for call in (*calls, *drawn(direction, 10, [1, 3, 24, 64, 1000], [1, 7, 56, 300], dtype=dtype)):
        op, workload = described(call)
        for card in (A100, H100):
            assert op.accepts(op.default_config(workload, card), workload, card), workload


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("last", [False, True])
def test_untuned_calls_use_a_halo_only_where_it_pays(direction, last):
    def strategy(*shapes, **options):
        op, workload = described(call_of(direction, *shapes, last=last, **options))
        return op.default_config(workload, H100)["strategy"]

    assert strategy(*MAIN) == strategy(*MAIN, padding=1) == ("halo_sums" if direction == "weight" else "halo")
    assert strategy(*MAIN, stride=2) == ("im2col" if last else "gather")
    assert strategy((1, 32, 14, 14), MAIN[1]) == "gather"


def each_strategy(call, card):
    op, workload = described(call)
    return [request_for(op, workload, config, card) for config in op.default_configs(workload, card)]


@pytest.mark.nvcc
@pytest.mark.parametrize(("card", "last"), [(A100, False), (H100, True)], ids=["sm_80", "sm_90a"])
def test_every_strategy_builds_past_int32(card, last, shared_cache):
    calls = [call_of(direction, *PAST_INT32, last=last, padding=1) for direction in ("forward", "weight")]
    requests = [request for call in calls for request in each_strategy(call, card)]
    assert {request.config["strategy"] for request in requests} == {"gather", "halo", "halo_sums"}
    build_together(requests, shared_cache)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_defaults_are_right_on_drawn_problems(direction, cache):
    calls = drawn(direction, 12, [1, 3, 8, 40], [1, 7, 16, 30])
    check_requests([request for call in calls for request in each_strategy(call, choose("cuda"))], cache)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("last", "stride"), [(False, 1), (True, 1), (False, (1, 2))])
@pytest.mark.huge
def test_past_int32(direction, last, stride):
    """Only the two images at the ends are not zero, so PyTorch need only be asked about those."""
    options = {"padding": 1, "stride": stride}
    function, (first, second, *sizes), _ = call_of(direction, *PAST_INT32, last=last, device="cuda", **options)
    first[1:-1] = 0
    actual = function(first, second, *sizes, **options)
    ends = [0, -1]
    few = (first[ends].double(), (second[ends] if direction == "weight" else second).double())
    sizes = [(2, *PAST_INT32[0][1:])] if direction == "input" else sizes
    expected = function.definition.reference(*few, *sizes, **options).round().half()
    assert torch.equal(actual if direction == "weight" else actual[ends], expected)
    assert direction == "weight" or not actual[1:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [1, 2])
def test_a_weight_gradient_never_varies(stride):
    function, (grad_out, input, size), options = call_of("weight", *MAIN, device="cuda", stride=stride)
    grad_out.normal_(), input.normal_()
    first, *others = (function(grad_out, input, size, **options) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "input_shape", "weight_shape", "last", "options"),
    [
        ("halo_sums", (140, 24, 15, 30), (24, 24, 3, 3), False, {"padding": 1}),
        ("halo_sums", (140, 24, 17, 31), (24, 24, 3, 3), True, {}),
        ("depthwise_window", (4, 6, 21, 23), (6, 1, 3, 3), False, {"padding": 1, "groups": 6}),
        ("depthwise_window", (4, 24, 22, 24), (24, 1, 3, 3), True, {"stride": 2, "groups": 24}),
    ],
)
def test_a_nan_reaches_only_the_weights_that_it_meets(strategy, input_shape, weight_shape, last, options):
    function, (grad_out, input, _), _ = call_of("weight", input_shape, weight_shape, last, device="cpu", **options)
    for channel, (y, x) in enumerate([(-1, -1), (0, 0), (4, 5), (-1, 3), (4, -1), (5, -2)]):
        input[channel % 3, channel, y, x] = [math.nan, math.inf][channel % 2]
    expected = torch.nn.grad.conv2d_weight(input.double(), weight_shape, grad_out.double(), **options).half()
    actual = function.with_config(strategy=strategy)(grad_out.cuda(), input.cuda(), weight_shape, **options)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_float32_keeps_every_bit_without_tf32():
    input = torch.randn(2, 24, 9, 9, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert torch.equal(conv2d(input, torch.eye(24, device="cuda").view(24, 24, 1, 1)), input)


@pytest.mark.gpu
def test_float32_keeps_every_bit_without_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    input = torch.randn(2, 24, 9, 9, device="cuda")
    assert torch.equal(conv2d(input, torch.eye(24, device="cuda").view(24, 24, 1, 1)), input)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tf32_errors_average_out(direction):
    function, given, _ = call_of(direction, (4, 32, 16, 16), (32, 32, 3, 3), False, torch.float32, "cuda")
    arguments = [each.uniform_() if torch.is_tensor(each) else each for each in given]
    exact = function.definition.reference(*(each.double() if torch.is_tensor(each) else each for each in arguments))
    errors = function(*arguments) / exact - 1
    assert errors.mean().abs() < 5e-5
