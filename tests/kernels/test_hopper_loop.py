"""The main loop that products and convolutions share on Hopper: its configs, and what only a card can show."""

import inspect
import itertools
import math
import random

import pytest
import torch
from autotune_kernels.matmul.cuda import ring_configs
from autotune_kernels.pieces.hopper.tiling import Tiling
from conformance import build_together, check_requests
from drawn_convolutions import DIRECTIONS, drawn_convolution, expected
from helpers import H100, request_for, workload_of
from torch.testing import assert_close

from autotune import ops
from autotune.core.device import choose
from autotune.definition.modes import MODES
from autotune.manifest.rows import workloads_of
from autotune.runtime import kernels
from autotune.runtime.launch import make_launch
from autotune.store.binaries import Binaries

PRODUCTS = ("addmm", "linear_activation", "linear_glu")
STRATEGIES = ("ring", "im2col", "folded")


def drawn_product(rng, name):
    m, k, n = rng.randint(*rng.choice([(1, 40), (130, 900), (2000, 9000)])), rng.randint(8, 700), rng.randint(8, 900)
    m, k, n = (size if rng.random() < 0.2 else -size // 8 * -8 for size in (m, k, n))
    row = {"m": m, "k": k, "n": n, "tf32": True}
    row |= {"dtypes": [rng.choice(["float16", "bfloat16", "float32"])]}
    if name == "addmm":
        row |= {"trans_a": rng.random() < 0.5, "trans_b": rng.random() < 0.5}
        row |= {"input_shape": rng.choice([[m, n], [m, 1], [n]])}
    else:
        row |= {"saves": rng.random() < 0.5, "activation": rng.choice(["relu", "gelu", "gelu_tanh", "silu"])}
    if name == "linear_activation":
        row |= {"bias_shape": [n]} | rng.choice([{}, {"residual_shape": [m, n]}])
    op = getattr(ops, name).definition
    (workload,) = workloads_of(op, row)
    return op, (rng.random() < 0.3 and op.varied(workload)) or workload


def large_convolution(rng, direction, device):
    ins, dtype = rng.choice([3, 32, 64, 96]), rng.choice([torch.float16, torch.bfloat16, torch.float32])
    return drawn_convolution(rng, direction, ins, rng.randint(300, 500), dtype, device)


def drawn(rng, kind):
    if kind in PRODUCTS:
        return drawn_product(rng, kind)
    function, arguments, options = large_convolution(rng, kind, "meta")
    return function.definition, workload_of(function, *arguments, **options)


def branches(op, workload, card):
    templates = [each for each in op.serving(workload, card) if each.name in STRATEGIES]
    return [(each, each.branch(workload, card, {}, {"strategy": each.name})) for each in templates]


@pytest.mark.parametrize("kind", [*PRODUCTS, *DIRECTIONS])
def test_a_default_lies_in_the_space(kind):
    rng, found = random.Random(0), 0
    for _ in range(12):
        op, workload = drawn(rng, kind)
        for template, branch in branches(op, workload, H100):
            if config := template.default_config(workload, H100, {"strategy": template.name}):
                assert config in branch, workload
                found += 1
    assert found >= 4


@pytest.fixture
def card():
    if (card := choose("cuda")).arch != "sm_90a":
        pytest.skip("needs Hopper")
    return card


def test_a_gate_leaves_tf32_to_pytorch():
    op, row = ops.linear_glu.definition, {"m": 512, "k": 512, "n": 512, "tf32": True}
    workloads = [workloads_of(op, row | {"dtypes": [dtype]})[0] for dtype in ("float16", "float32")]
    assert [len(op.serving(each, H100)) for each in workloads] == [1, 0]


def drawn_requests(rng, op, workload, card):
    """One for each strategy, unless none of its configs is valid with the splits that are drawn."""
    for _, branch in branches(op, workload, card):
        knobs = {**branch.knobs, "splits": rng.choice([[1], [1], [2, 3, 7]])}
        configs = ({name: rng.choice(values) for name, values in knobs.items()} for _ in range(2000))
        if config := next(filter(branch.valid, configs), None):
            yield request_for(op, workload, config, card)


def launched(request, cache, *arguments, **options):
    given = inspect.signature(request.op.reference).bind(*arguments, **options)
    given.apply_defaults()
    return make_launch(request, kernels.obtain(request, Binaries(cache)))(*given.arguments.values())[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
def test_drawn_configs_of_a_product_pass_the_check(name, card, cache):
    rng, requests = random.Random(1), []
    while len(requests) < 6:
        requests += drawn_requests(rng, *drawn_product(rng, name), card)
    check_requests(requests, cache)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_drawn_configs_of_a_convolution_are_exact(direction, card, cache):
    rng, cases = random.Random(1), []
    while len(cases) < 6:
        function, arguments, options = call = large_convolution(rng, direction, "cuda")
        workload = workload_of(function, *arguments, **options)
        cases += [(each, *call) for each in drawn_requests(rng, function.definition, workload, card)]
    build_together([request for request, *_ in cases], cache)
    for request, function, arguments, options in cases:
        actual = launched(request, cache, *arguments, **options)
        assert torch.equal(actual, expected(function, arguments, options).to(actual.dtype)), request


def with_nans(direction, ins, kernel, stride, dtype, device):
    """A call whose images have NaNs and infinities, also in their corners."""

    def tensor(*shape):
        return torch.randint(-2, 3, shape, dtype=dtype).contiguous(memory_format=torch.channels_last)

    torch.manual_seed(0)
    input, weight = tensor(48, ins, 30, 33), tensor(40, ins, *kernel)
    grad_out = tensor(*torch.conv2d(input.to("meta"), weight.to("meta"), None, stride, 1).shape)
    images = grad_out if direction == "input" else input
    spots = [(0, 0), (-1, -1), (4, 5), (5, 4), (6, 6), (-2, -3)]
    for image, ((y, x), value) in enumerate(itertools.product(spots, [math.nan, math.inf, -math.inf])):
        images[-image, image % 2, y, x] = value
    function, *arguments = {
        "forward": (ops.conv2d, input, weight, torch.arange(40).to(dtype)),
        "input": (ops.conv2d_input_gradient, grad_out, weight, input.shape),
        "weight": (ops.conv2d_weight_gradient, grad_out, input, weight.shape),
    }[direction]
    options = {"stride": stride, "padding": 1}
    wanted = expected(function, arguments, options).to(device, dtype)
    return function, [x.to(device) if torch.is_tensor(x) else x for x in arguments], options, wanted


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_nan_reaches_only_the_sums_that_it_is_part_of(direction, card, cache):
    """No kernel here is a multiple of its stride, and no count of channels fills a step."""
    MODES["conv_tf32"].write(True)
    cases = []
    for *problem, knobs in [
        (3, (7, 7), (2, 2), torch.bfloat16, {"strategy": "folded"}),
        (3, (5, 3), (2, 2), torch.float32, {"strategy": "folded", "splits": 2}),
        (5, (2, 4), (3, 2), torch.float16, {"strategy": "folded", "multicast": "right"}),
        (48, (3, 3), (2, 2), torch.float16, {"strategy": "im2col"}),
    ]:
        function, arguments, options, _ = call = with_nans(direction, *problem, "cuda")
        op, workload = function.definition, workload_of(function, *arguments, **options)
        (branch,) = (branch for each, branch in branches(op, workload, card) if each.name == knobs["strategy"])
        config = max(branch, key=lambda config: len(config.items() & knobs.items()))
        cases.append((request_for(op, workload, config, card), *call[1:]))
    build_together([request for request, *_ in cases], cache)
    for request, arguments, options, wanted in cases:
        actual = launched(request, cache, *arguments, **options)
        assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True, msg=f"{request.workload} {request.config}")


def ring_config(rows, columns, warpgroups, **knobs):
    usual = {"alternate": False, "multicast": "none", "swizzle": 1, "splits": 1, "swap": False, "trim": False}
    return {"strategy": "ring", "rows": rows, "columns": columns, "warpgroups": warpgroups, **usual, **knobs}


def linear_of(m, k, n, varies=False):
    (workload,) = workloads_of(ops.linear.definition, {"m": m, "k": k, "n": n, "dtypes": ["float16"]})
    return ops.linear.definition.varied(workload) if varies else workload


@pytest.mark.parametrize(
    ("sizes", "tail"),
    [
        ((12608, 3072, 768), (264, 33, 4)),
        ((128 * 133, 8192, 256), (132, 1, 8)),
        ((128 * 133, 1024, 256), (132, 1, 4)),  # a share has four steps at least
        ((128 * 198, 1024, 256), (132, 66, 2)),
        ((128 * 199, 1024, 256), None),  # over half of the wave is busy
        ((128 * 264, 1024, 256), None),  # all of it
        ((128 * 33, 1024, 256), None),  # a number of splits does the same
        ((128 * 133, 512, 256), None),  # the second launch would cost more than it saves
    ],
)
def test_the_last_wave_is_split_only_if_it_leaves_half_the_card_idle(sizes, tail):
    workload, config = linear_of(*sizes), ring_config(128, 256, 2, splits="tail")
    assert ops.linear.definition.accepts(config, workload, H100) == bool(tail)
    assert not tail or Tiling.of(ring_configs.product_of(workload), H100, config).tail() == tail


def test_trimming_is_for_tiles_that_may_be_ragged():
    sizes = [(256, 4096, 4096), (197, 4096, 4096), (256, 4096, 4000), (256, 4096, 4096, True)]
    config = ring_config(128, 64, 2, trim=True)
    assert [ops.linear.definition.accepts(config, linear_of(*each), H100) for each in sizes] == [False, *[True] * 3]


@pytest.mark.parametrize(
    ("sizes", "trims"),
    [
        ((1052, 12224, 832), True),
        ((1052, 12224, 832, True), False),
        ((1052, 128, 832), False),
        ((2048, 4096, 2048), False),
    ],
)
def test_a_default_trims_a_deep_ragged_product_of_fixed_sizes(sizes, trims):
    assert ops.linear.definition.default_config(linear_of(*sizes), H100)["trim"] is trims


def test_a_default_avoids_a_tile_that_takes_many_narrow_boxes():
    """A swapped tile of 208 columns fits best, but comes in 13 boxes of 16, and takes 1.4 times as long."""
    left, right = (torch.empty(1052, size, dtype=torch.bfloat16, device="meta") for size in (832, 12224))
    workload = workload_of(ops.mm, left.T, right)
    tiling = Tiling.of(ring_configs.product_of(workload), H100, ops.mm.definition.default_config(workload, H100))
    assert min(map(tiling.run_length, tiling.operands, (tiling.rows, tiling.columns))) >= 32


def test_many_rows_are_swapped_where_finer_tiles_fill_the_wave():
    workload = linear_of(3342, 2432, 576)
    tiling = Tiling.of(ring_configs.product_of(workload), H100, ops.linear.definition.default_config(workload, H100))
    assert (tiling.swap, tiling.jobs) == (True, 126)


def test_a_manifest_that_asks_for_the_tail_gets_only_this_loop():
    input, weight = (
        torch.empty(shape, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
        for shape in ((128, 256, 14, 14), (256, 256, 3, 3))
    )
    convolution = workload_of(ops.conv2d, input, weight, padding=1)
    for op, workload, own in [(ops.linear, linear_of(12608, 3072, 768), "ring"), (ops.conv2d, convolution, "im2col")]:
        assert {each["strategy"] for each in op.definition.space(workload, H100, {"splits": ["tail"]})} == {own}


@pytest.mark.nvcc
def test_a_trimmed_product_with_a_split_tail_builds_without_spills():
    from autotune.backends.building import build

    config = ring_config(128, 256, 2, multicast="right", splits="tail", trim=True)
    (built,) = build([request_for(ops.linear.definition, linear_of(2048, 4096, 4104, True), config, H100).program])
    (descriptor,) = built.descriptors.values()
    assert [each["spill_bytes"] for each in descriptor["launches"]] == [0, 0]


def integers(*shape, device):
    """Their sums are exact, in any order."""
    return torch.randint(-2, 3, shape, device=device).half()


def edge_cases(card):
    """Calls with a config that splits the last wave, trims or swaps, and whether their rows come at run time."""
    device, wave = card.torch, 64 * (card.units // 2)  # rows, in tiles of 64 by 128 or twice that, of 200 columns
    weight, up_weight, bias = (integers(*shape, device=device) for shape in ((200, 1096), (200, 1096), (200,)))

    def linear(rows):
        return ops.linear, [integers(rows, 1096, device=device), weight, bias], {}

    # The shares of the last wave are then 4, 2, 1 and 4.
    for rows in (wave + 5, wave + 64 * (card.units // 4) - 3, 2 * wave - 70, 7):
        yield *linear(rows), ring_config(64, 128, 1, multicast="left", splits="tail", trim=True), True
    for rows in (1, 64, 129, 197, 256):
        yield *linear(rows), ring_config(128, 64, 2, multicast="right", trim=True), True
    yield *linear(21), ring_config(64, 32, 1, multicast="right", swap=True, splits=2, trim=True), False
    wide = [integers(*shape, device=device) for shape in ((2008, 1096), (2008,), (333, 2008))]
    for rows, tile, multicast in [(333, (128, 104), "none"), (777, (256, 112), "left"), (130, (128, 80), "right")]:
        config = ring_config(*tile, 2, multicast=multicast, swap=True, trim=rows == 777)
        yield ops.linear, [integers(rows, 1096, device=device), *wide[:2]], {}, config, False
    for tile, multicast in [((192, 80), "none"), ((192, 176), "left")]:
        yield *linear(3342), ring_config(*tile, 3, multicast=multicast, swap=True, trim=True), False
    config, input = ring_config(128, 176, 2, swap=True), integers(333, 1096, device=device)
    yield ops.addmm, [wide[2], input, wide[0].T.contiguous()], {}, config, False
    operands = [integers(*shape, device=device) for shape in ((wave + 5, 200), (wave + 5, 1096), (1096, 200))]
    yield ops.addmm, operands, {}, ring_config(64, 128, 2, alternate=True, splits="tail", trim=True), False
    gated = {name: value for name, value in ring_config(64, 256, 1, splits="tail").items() if name != "strategy"}
    yield ops.linear_glu, [operands[1] / 16, weight, up_weight], {"activation": "relu"}, gated, False
    shapes = ((card.units // 2 + 1, 128, 11, 12), (72, 128, 3, 3))
    images = [integers(*shape, device=device).contiguous(memory_format=torch.channels_last) for shape in shapes]
    config = {name: value for name, value in gated.items() if name not in ("swap", "trim")}
    yield ops.conv2d, images, {"padding": 1}, config | {"strategy": "im2col", "columns": 96}, False


@pytest.mark.gpu
def test_split_tails_and_trimmed_or_swapped_tiles_are_exact(card, cache):
    cases = []
    for function, arguments, options, config, varies in edge_cases(card):
        op, workload = function.definition, workload_of(function, *arguments, **options)
        request = request_for(op, op.varied(workload) if varies else workload, config, card)
        assert varies or op.accepts(config, workload, card), config
        cases.append((request, function, arguments, options))
    build_together([request for request, *_ in cases], cache)
    for request, function, arguments, options in cases:
        wanted = function.definition.reference(*(each.double() for each in arguments), **options)
        wanted = wanted[0] if isinstance(wanted, tuple) else wanted
        wanted = (wanted * 256).round() / 256  # cuDNN need not be exact, and a gate's results are such fractions
        assert torch.equal(launched(request, cache, *arguments, **options), wanted.half()), request
    check_requests([request for request, *_ in cases if not request.workload.varies], cache)


@pytest.mark.gpu
def test_im2col_rounds_to_tf32(card):
    """A filter of one tap shows each pixel as the tensor cores got it."""
    input = torch.randn(8, 32, 16, 16, device="cuda").contiguous(memory_format=torch.channels_last)
    input.view(torch.int32).bitwise_or_(1)  # no ties
    rounded = ((input.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    weight = torch.eye(32, device="cuda").view(32, 32, 1, 1)
    assert torch.equal(ops.conv2d.with_config(strategy="im2col")(input, weight, padding=1)[..., 1:-1, 1:-1], rounded)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_past_int32(direction, card, cache):
    """Only the two images at the ends are not zero, so PyTorch need only be asked about those."""

    def call_on(images):
        return {
            "forward": (ops.conv2d, images, weight),
            "input": (ops.conv2d_input_gradient, images, weight, images.shape),
            "weight": (ops.conv2d_weight_gradient, images, images, weight.shape),
        }[direction]

    options = {"dtype": torch.float16, "device": "cuda", "memory_format": torch.channels_last}
    images, weight = (torch.empty(each, **options).random_(-2, 3) for each in ((2100, 64, 128, 128), (64, 64, 3, 3)))
    images[1:-1] = 0
    images[:, :, :-32] = 0  # so that sums of squares fit float16
    function, *arguments = call_on(images)
    op, workload = function.definition, workload_of(function, *arguments, padding=1)
    request = request_for(op, workload, op.default_config(workload, card), card)
    assert request.config["strategy"] == "im2col"
    actual = launched(request, cache, *arguments, padding=1)
    wanted = expected(function, call_on(images[[0, -1]])[1:], {"padding": 1}).half()
    assert torch.equal(actual if direction == "weight" else actual[[0, -1]], wanted)
    assert direction == "weight" or not actual[1:-1].any()
