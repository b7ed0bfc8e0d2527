"""A convolution with its batch norm: the gradients, the check itself, and the tilings that keep sums in registers."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.convolution.normalised.cuda import configs
from conformance import check_requests
from helpers import H100, ROOT, entries, request_for, served_by
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.checking import cases
from autotune.core.device import choose
from autotune.manifest.rows import workloads_of

KINDS = {
    "plain": (ops.conv2d_batch_norm, lambda x: x),
    "relu": (ops.conv2d_batch_norm_relu, F.relu),
    "gelu": (partial(ops.conv2d_batch_norm_activation, activation="gelu"), F.gelu),
}


def images(*shape, **options):
    return torch.randn(shape, **options).contiguous(memory_format=torch.channels_last)


def arguments(dtype=torch.float32):
    bias, *state = (torch.rand(6, dtype=dtype) + 0.5 for _ in range(5))
    return [images(3, 4, 5, 5, dtype=dtype), images(6, 4, 3, 3, dtype=dtype), bias, *state]


def separately(function, input, weight, bias, mean, variance, scale, shift, padding, training, residual=0):
    convolved = F.conv2d(input, weight, bias, padding=padding)
    return function(F.batch_norm(convolved, mean, variance, scale, shift, training) + residual)


@pytest.fixture
def own_backward(tmp_path):
    """During a recording PyTorch serves each op, but autograd goes through the op's own `backward`."""
    with autotune.configure(allow_torch=True), autotune.record(tmp_path / "recorded.yaml"):
        yield


@pytest.mark.usefixtures("own_backward")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_results_statistics_and_two_derivatives_are_pytorchs(kind, training):
    given, residual, outcomes = arguments(torch.float64), images(3, 6, 5, 5, dtype=torch.float64), []
    for call in (KINDS[kind][0], partial(separately, KINDS[kind][1])):
        own = [each.clone().requires_grad_(index not in (3, 4)) for index, each in enumerate(given)]
        added = {} if kind == "plain" else {"residual": residual.clone().requires_grad_()}
        leaves = [each for each in (*own, *added.values()) if each.requires_grad]
        out = call(*own, padding=1, training=training, **added)
        loss = (out * residual).square().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        again = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in again), leaves)
        outcomes.append((out, out.stride(), own[3:5], first, second))
    assert_close(*outcomes, rtol=1e-6, atol=1e-5)


@pytest.mark.usefixtures("own_backward")
def test_the_result_of_a_plain_batch_norm_may_be_overwritten():
    given, gradients = arguments(), []
    for call in (ops.conv2d_batch_norm, partial(separately, lambda x: x)):
        out = call(given[0], given[1].requires_grad_(), *given[2:], padding=1, training=True)
        gradients.append(torch.autograd.grad(out.sigmoid_().sum(), given[1]))
    assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_an_empty_batch_leaves_the_statistics_and_has_zero_gradients():
    input, weight, *others = arguments()
    before = others[1].clone()
    out = ops.conv2d_batch_norm_relu(input[:0], weight.requires_grad_(), *others, training=True)
    assert out.shape == (0, 6, 3, 3)
    assert_close((torch.autograd.grad(out.sum(), weight)[0], others[1]), (torch.zeros_like(weight), before))


def test_autocast_lowers_only_the_convolution():
    wanted = r"weight: bfloat16\[6, 4, 3, 3\], bias: bfloat16.* running_var: float32.* norm_weight: float32"
    with (
        torch.autocast("cpu"),
        autotune.configure(on_miss="error"),
        pytest.raises(autotune.NotTunedError, match=wanted),
    ):
        ops.conv2d_batch_norm(*arguments())


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"norm_weight": torch.ones(4)}, "norm_weight should contain 6 elements"),
        ({"residual": torch.ones(3, 6, 5, 5)}, r"residual is float32\[3, 6, 5, 5\]"),
        ({"running_mean": None, "running_var": None}, "must be defined in evaluation mode"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"groups": 2}, "needs 8 input channels"),
    ],
)
def test_bad_arguments_are_named(changed, cause):
    op = ops.conv2d_batch_norm_activation
    with pytest.raises(autotune.ArgumentError, match=cause):
        op(**dict(zip(op.definition.names, arguments(), strict=False)) | changed)


def shifted_variance(exact, stored):
    return (stored - stored[:1, :, :1, :1]).var((0, 2, 3), correction=0)


def naive_variance(exact, stored):
    return (stored.square().mean((0, 2, 3)) - stored.mean((0, 2, 3)).square()).clamp(min=0)


def unrounded_variance(exact, stored):
    return exact.var((0, 2, 3), correction=0)


@pytest.mark.parametrize(
    ("variance", "dtype", "is_right"),
    [
        (shifted_variance, "bfloat16", True),
        (shifted_variance, "float32", True),
        (naive_variance, "bfloat16", False),
        (naive_variance, "float32", False),
        (unrounded_variance, "bfloat16", False),
    ],
)
def test_the_check_tells_a_careless_variance(variance, dtype, is_right):
    op, absent = ops.conv2d_batch_norm.definition, dict.fromkeys(("running_mean_shape", "running_var_shape"))
    row = {"input_shape": [8, 8, 9, 9], "weight_shape": [8, 8, 3, 3], "padding": 1, "training": True, "dtypes": [dtype]}
    (workload,) = workloads_of(op, row | absent)
    (recipe,) = (each for each in cases.recipes(op, workload, None) if each.name == "offset")
    case = cases.make_case(op, recipe, torch.device("cpu"))
    exact, scale, shift = case.expected["convolved"], case.values["norm_weight"], case.values["norm_bias"]
    stored = exact.to(getattr(torch, dtype))
    out, mean, _ = torch.native_batch_norm(stored.double(), scale.double(), shift.double(), None, None, True, 0, 1e-5)
    rstd = (variance(exact, stored.float()) + 1e-5).rsqrt()
    results = {"out": out.to(stored.dtype), "convolved": stored, "mean": mean.float(), "rstd": rstd}
    assert float(mean.min()) > 9e3
    verdict = op.compare(results, case.expected, case.values)
    assert verdict is None if is_right else "rstd has" in verdict


def test_resnet50_has_defaults_whose_blocks_keep_their_columns():
    rows = entries(ROOT / "manifests" / "resnet50_convolution_batch_norm.yaml")
    training = [each for each in rows if each.op.name.startswith("conv2d_batch_norm") and each.workload["training"]]
    assert len(training) > 20
    for entry in training:
        config = entry.op.default_config(entry.workload, H100)
        tiling = getattr(configs, config["strategy"].upper()).tiling(entry.workload, H100, config)
        assert entry.op.accepts(config, entry.workload, H100)
        assert tiling.clusters % tiling.jobs_across == 0
        assert tiling.clusters * tiling.cluster >= min(tiling.jobs * tiling.cluster, 0.9 * H100.units)


@pytest.mark.parametrize(("size", "training", "is_covered"), [(65, True, True), (66, True, False), (66, False, True)])
def test_a_nan_that_no_tap_reads_cannot_reach_the_statistics(size, training, is_covered):
    """At an even size the last row lies only under the taps that folding adds."""
    op = ops.conv2d_batch_norm.definition
    row = {"input_shape": [32, 3, size, size], "weight_shape": [64, 3, 3, 3], "stride": 2, "training": training}
    (workload,) = workloads_of(op, row | {"dtypes": ["float16"], "memory_format": "channels_last"})
    assert bool(op.serving(workload, H100)) == is_covered


@pytest.fixture
def card():
    if (card := choose("cuda")).arch != "sm_90a":
        pytest.skip("needs Hopper")
    return card


def drawn_request(rng, training, card):
    """Of enough rows that each block takes several jobs."""
    op = rng.choice([ops.conv2d_batch_norm_relu, ops.conv2d_batch_norm_activation]).definition
    ins, taps, stride = rng.choice([(3, 7, 2), (64, 1, 1), (40, 3, 1), (64, 3, 2)])
    row = {"input_shape": [rng.randint(60, 90) * stride**2, ins, 27, 29], "stride": stride, "padding": taps // 2}
    row |= {"weight_shape": [rng.choice([40, 64, 256, 328]), ins, taps, taps], "memory_format": "channels_last"}
    row |= {"dtypes": [rng.choice(["float16", "bfloat16", "float32"])], "residual": rng.random() < 0.5}
    (workload,) = workloads_of(op, row | {"training": training})
    return request_for(op, workload, rng.choice(list(op.space(workload, card))), card)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
def test_drawn_configs_pass_the_check(training, card, cache):
    rng = random.Random(0)
    check_requests([drawn_request(rng, training, card) for _ in range(4)], cache)


@pytest.mark.gpu
def test_in_inference_a_nan_reaches_only_the_sums_that_it_is_part_of(card):
    input, weight = images(32, 3, 40, 40).mul_(2).round_(), images(40, 3, 3, 3).round_()
    input[::3, 0, 5, 7] = torch.nan
    state, residual = [torch.rand(40) + 0.5 for _ in range(4)], images(32, 40, 19, 19).half()
    wanted = F.relu(F.batch_norm(F.conv2d(input.double(), weight.double(), stride=2).float(), *state) + residual)
    given = input.half().cuda(), weight.half().cuda(), None, *(each.cuda() for each in state)
    out, served = served_by(lambda: ops.conv2d_batch_norm_relu(*given, stride=2, residual=residual.cuda()))
    assert served == {"default": 1}
    assert_close(out.cpu(), wanted.half(), rtol=2e-3, atol=1e-3, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("training", [True, False])
def test_past_int32(training, card):
    """The images are all alike, so one has the statistics of all."""
    one, weight = (images(*each, device="cuda").round_().half() for each in ((1, 8, 128, 128), (64, 8, 1, 1)))
    added, state = images(1, 64, 128, 128, device="cuda").half(), torch.rand(4, 64, device="cuda") + 0.5
    convolved = F.conv2d(one.double(), weight.double())
    wanted = F.relu(F.batch_norm(convolved, *state.double(), training=training) + added).half()
    input, residual = (
        each.expand(2100, -1, -1, -1).contiguous(memory_format=torch.channels_last) for each in (one, added)
    )
    call = input, weight, None, *state
    assert residual.numel() > 2**31
    out = ops.conv2d_batch_norm_relu(*call, training=training, residual=residual)
    assert_close(out[[0, 2047, 2048, -1]], wanted.expand(4, -1, -1, -1), rtol=2e-3, atol=1e-3)
