"""Depthwise convolutions on CUDA: their geometry, what builds, and sizes past 32 bits."""

import itertools
import math

import pytest
import torch
from autotune_kernels.convolution.cuda.depthwise.configs import Teams, Walk
from autotune_kernels.convolution.cuda.depthwise.stencil import Stencil
from autotune_kernels.convolution.definition import conv2d, conv2d_input_gradient, conv2d_weight_gradient
from conformance import build_together, check_requests
from helpers import A100, H100, request_for
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from autotune import TensorSpec
from autotune.core.device import choose

OPS = {
    "forward": conv2d.definition,
    "input": conv2d_input_gradient.definition,
    "weight": conv2d_weight_gradient.definition,
}
STRATEGIES = ("depthwise_window", "depthwise_direct")


def workload_for(direction, shape, multiplier=1, taps=3, stride=1, padding=1, dilation=1, dtype="float16", last=False):
    """None if the kernel is larger than the padded input."""
    out_size = [(size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1 for size in shape[2:]]
    if min(out_size) < 1:
        return None
    weight = TensorSpec((shape[1] * multiplier, 1, taps, taps), dtype)
    x, out = TensorSpec(shape, dtype), TensorSpec((shape[0], shape[1] * multiplier, *out_size), dtype)
    x, out = (x.channels_last(), out.channels_last()) if last else (x, out)
    values = {
        "forward": {"input": x, "weight": weight, "bias": None},
        "input": {"grad_out": out, "weight": weight, "input_size": shape},
        "weight": {"grad_out": out, "input": x, "weight_size": weight.shape},
    }[direction]
    values |= {"stride": (stride,) * 2, "padding": (padding,) * 2, "dilation": (dilation,) * 2}
    return OPS[direction].workload(values | {"groups": shape[1], "channels_last": last})


def default_of(direction, workload, strategy, device=H100):
    op = OPS[direction]
    (config,) = (each for each in op.default_configs(workload, device) if each["strategy"] == strategy)
    return request_for(op, workload, config, device)


def walk_of(workload, config):
    return Walk(Stencil.of(workload), **{name: value for name, value in config.items() if name != "strategy"})


def terms_of_walk(walk):
    """Input row, output row and tap of each product, found as the kernels find them."""
    down, taps = walk.stencil.down, walk.stencil.down.taps
    first = walk.route.start if walk.stencil.problem.direction == "weight" else -down.lag
    for step, (taken, tap, slot) in itertools.product(range(first, walk.route.stop), down.links):
        source, result = step * down.stride + down.lead + taken, step * down.spread + slot
        assert 0 <= slot < down.open_results
        if 0 <= source < down.source and 0 <= result < down.result:
            yield (result, source, taps - 1 - tap) if walk.stencil.transposed else (source, result, tap)


@pytest.mark.parametrize("direction", OPS)
def test_a_walk_meets_each_term_once(direction):
    for size, taps, stride, padding, dilation in itertools.product((1, 2, 9), (1, 2, 5), (1, 2, 3), (0, 1, 7), (1, 2)):
        if workload := workload_for(direction, (1, 2, size, size), 1, taps, stride, padding, dilation):
            walk = Walk(Stencil.of(workload), 128, channels=1, columns=1, rows=8, steps=1, prefetch=False)
            outputs = itertools.product(range(walk.stencil.problem.out_size[0]), range(taps))
            terms = [(row * stride + tap * dilation - padding, row, tap) for row, tap in outputs]
            assert sorted(terms_of_walk(walk)) == sorted(term for term in terms if 0 <= term[0] < size)


SIZES = st.one_of(st.integers(1, 40), st.sampled_from([56, 126, 128, 1000, 4096]))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    direction=st.sampled_from(list(OPS)),
    shape=st.tuples(st.integers(1, 64), SIZES.map(lambda size: size + 1), SIZES, SIZES),
    options=st.tuples(*map(st.sampled_from, ([1, 2, 3, 97], [1, 2, 3, 7, 31], [1, 2, 3, 50], [0, 1, 15], [1, 2, 12]))),
    dtype=st.sampled_from(["float16", "float32"]),
    last=st.booleans(),
)
def test_any_problem_has_a_default_whose_accesses_are_aligned_and_cover_it(direction, shape, options, dtype, last):
    op, workload = OPS[direction], workload_for(direction, shape, *options, dtype, last)
    if workload is None:
        return
    config = op.default_config(workload, H100)
    assert config["strategy"] in STRATEGIES
    assert op.accepts(config, workload, H100)
    if config["strategy"] == "depthwise_window":
        walk = walk_of(workload, config)
        assert walk.strips * walk.turns * walk.steps >= len(walk.route)
        assert walk.chunks * walk.outputs == shape[1] * options[0]
        for patch in (walk.source, walk.result):
            assert all(start % width == 0 and patch.width % width == 0 for start, _, width in patch.accesses)
            lanes = {start + lane for start, count, width in patch.accesses for lane in range(count * width)}
            needed = range(patch.channels) if patch.channels_last else [each - patch.origin for each in patch.window]
            assert set(needed) <= lanes <= set(range(patch.length))


def test_teams_hold_every_chunk_and_fit_their_block():
    for chunks, threads, adjacent in itertools.product(range(1, 300), (64, 256), (False, True)):
        teams = Teams.of(chunks, threads, adjacent)
        assert threads // 2 < teams.threads <= threads
        assert (teams.groups - 1) * teams.group < chunks <= teams.groups * teams.group
        assert teams.group > 1 or teams.threads % 32 == 0  # whole warps shuffle


@pytest.mark.parametrize("device", [A100, H100], ids=lambda device: device.arch)
def test_both_strategies_build_past_two_to_the_31_elements(device, cache):
    last = device is H100
    requests = [
        default_of(direction, workload_for(direction, (2, 34, 8192, 8190), 2, last=last), strategy, device)
        for direction, strategy in itertools.product(OPS, STRATEGIES)
    ]
    build_together(requests, cache)


def test_large_kernels_and_multipliers_build(cache):
    workloads = [
        (direction, workload_for(direction, (2, 3, 40, 40), *options))
        for direction, options in itertools.product(OPS, [(1, 31), (1024, 3)])
    ]
    requests = [request_for(OPS[name], each, OPS[name].default_config(each, H100), H100) for name, each in workloads]
    assert {request.config["strategy"] for request in requests} == set(STRATEGIES)
    build_together(requests, cache)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_both_strategies_are_right_on_large_planes(last, cache):
    card = choose("cuda")
    workloads = {direction: workload_for(direction, (8, 32, 128, 128), 2, padding=0, last=last) for direction in OPS}
    check_requests([default_of(*each, strategy, card) for each in workloads.items() for strategy in STRATEGIES], cache)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dilation", [1, 40], ids=STRATEGIES)
@pytest.mark.huge
def test_past_two_to_the_31_elements(layout, dilation):
    shape, options = (260, 32, 512, 512), {"padding": dilation, "dilation": dilation, "groups": 32}
    assert math.prod(shape) > 2**31
    x, gradient = (torch.empty(shape, dtype=torch.half, device="cuda", memory_format=layout) for _ in range(2))
    x.normal_()
    gradient.normal_(std=0.1)
    weight = torch.randn(32, 1, 3, 3, dtype=torch.half, device="cuda")
    out = conv2d(x, weight, **options)
    grad_input = conv2d_input_gradient(gradient, weight, shape, **options)
    grad_weight, total = conv2d_weight_gradient(gradient, x, weight.shape, **options), 0
    for part in (slice(start, start + 4) for start in range(0, shape[0], 4)):
        leaves = x[part].double().contiguous().requires_grad_(), weight.double().requires_grad_()
        expected = torch.nn.functional.conv2d(*leaves, **options)
        gradients = torch.autograd.grad(expected, leaves, gradient[part].double())
        assert_close(out[part], expected.detach().half())
        assert_close(grad_input[part], gradients[0].half())
        total += gradients[1]
    assert_close(grad_weight, total.half(), rtol=1e-3, atol=0.05)
