"""What the conformance test does not see of the CPU kernels: their threads, and the shapes that they cover."""

import math
from dataclasses import replace

import pytest
import torch
from conformance import check_requests
from helpers import request_for
from torch.testing import assert_close

from autotune import ops
from autotune.core.device import choose
from autotune.manifest.rows import workloads_of
from autotune.runtime.gradients import backward_workloads
from autotune.store.binaries import Binaries


def default_requests(input, weight, **row):
    """For the output and both gradients, on a CPU of three threads."""
    op, device = ops.conv2d.definition, replace(choose("cpu"), units=3)
    (forward,) = workloads_of(op, {"input_shape": input, "weight_shape": weight, "conv_tf32": False, **row})
    passes = [(op, forward), *backward_workloads(op, forward, ["input", "weight"])]
    return [request_for(op, workload, op.default_config(workload, device), device) for op, workload in passes]


def test_every_strategy_runs_on_several_threads(shared_cache):
    """TileLang keeps a grid on one thread if it cannot prove its tasks independent, and only warns."""
    requests = [
        *default_requests([2, 70, 46, 30], [14, 70, 3, 3], stride=[1, 2]),
        *default_requests(
            [2, 40, 23, 20], [80, 1, 3, 3], stride=2, padding=1, groups=40, memory_format="channels_last"
        ),
        default_requests([2, 5, 28, 37], [5, 1, 5, 5], groups=5, padding=2)[0],
    ]
    check_requests(requests, shared_cache)
    assert {each.config["strategy"] for each in requests} == {"planes", "pixels", "rows"}
    assert all("omp parallel" in Binaries(shared_cache).find(each).source for each in requests)


@pytest.mark.parametrize(("weight", "options"), [((6, 3, 3, 3), {"stride": 2}), ((6, 1, 5, 3), {"padding": 1})])
def test_a_nan_reaches_only_the_weights_that_it_meets(weight, options):
    """With the stride, no tap reads the last column."""
    options = options | {"groups": 6 // weight[1]}
    input = torch.randint(-2, 3, (3, 6, 21, 22)).float()
    for channel, (y, x) in enumerate([(-1, -1), (0, 0), (4, 5), (-1, 3), (4, -1), (5, -2)]):
        input[channel % 3, channel, y, x] = [math.nan, math.inf][channel % 2]
    grad_out = torch.conv2d(input, torch.empty(weight), **options).random_(-2, 3)
    expected = torch.nn.grad.conv2d_weight(input.double(), weight, grad_out.double(), **options).float()
    actual = ops.conv2d_weight_gradient(grad_out, input, weight, **options)
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ([1, 3, 2160, 3840], [64, 3, 7, 7], {"stride": 2, "padding": 3}),
        ([1, 3, 1024, 1024], [768, 3, 32, 32], {"stride": 32}),
        ([1, 2048, 129, 129], [256, 2048, 3, 3], {"dilation": 36, "padding": 36}),
        ([1, 1021, 1009, 997], [1021, 1, 31, 31], {"groups": 1021}),
        ([1, 64, 1, 48000], [64, 64, 1, 101], {}),
    ],
)
def test_large_and_odd_shapes_have_a_config_that_fits_the_stack(input, weight, options, layout):
    for request in default_requests(input, weight, memory_format=layout, **options):
        assert request.config
        assert request.op.accepts(request.config, request.workload, request.device)


def test_what_would_overflow_an_index_or_the_stack_is_not_covered():
    for input in ([2**17, 4, 64, 64], [1, 4, 1, 2**20]):
        assert not any(request.config for request in default_requests(input, [4, 4, 1, 3]))
