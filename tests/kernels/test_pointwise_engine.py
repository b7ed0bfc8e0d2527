"""The pointwise and summing kernels on any layout, in any valid config, and at any size."""

import itertools
import random

import pytest
import torch
from autotune_kernels.pointwise.definition import sum_to_shape
from calls.pointwise import FLOATS, broadcasting_to
from conformance import any_layout, check_requests
from helpers import A100, H100, request_for, workload_of
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune import TensorSpec, ops
from autotune.core.device import choose
from autotune.runtime import build_limit as allowance
from autotune.runtime import kernels
from autotune.runtime.launch import make_launch
from autotune.store.binaries import Binaries

SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([2**power for power in range(22)]))


def random_shape(rng):
    return [rng.choice([1, 3, 7, 8, 16, 40, 129]) for _ in range(rng.randint(1, 3))]


def random_tensor(shape, dtype, rng):
    return any_layout(torch.zeros(shape, dtype=dtype), rng)


def random_request(function, arguments, device, rng, generic=False):
    op, workload = function.definition, workload_of(function, *arguments)
    configs = op.default_configs(workload, device, generic=True) if generic else op.space(workload, device)
    return request_for(op, workload, rng.choice(list(configs)), device)


@pytest.mark.parametrize("generic", [False, True], ids=["for one shape", "generic"])
def test_any_layouts_in_any_config(generic, device, cache):
    rng, requests = random.Random(1), []
    for _ in range(24 if device == "cuda" else 10):
        shape, dtype = random_shape(rng), rng.choice([*FLOATS, torch.uint8])
        operands = [random_tensor(each, dtype, rng) for each in (shape, broadcasting_to(shape, rng))]
        requests.append(random_request(ops.add, rng.sample(operands, 2), choose(device), rng, generic))
    check_requests(requests, cache)


def test_any_sum_in_any_config(device, cache):
    rng, requests = random.Random(2), []
    for _ in range(32 if device == "cuda" else 14):
        shape = [rng.choice([2, 50]), *random_shape(rng)]
        arguments = random_tensor(shape, rng.choice(FLOATS), rng), tuple(broadcasting_to(shape, rng))
        if arguments[0].numel() < 2**21:
            requests.append(random_request(sum_to_shape, arguments, choose(device), rng))
    check_requests(requests, cache)


def test_a_result_has_the_strides_that_torch_gives():
    rng = random.Random(3)
    for _ in range(500):
        shape = [rng.randint(2, 5) for _ in range(rng.randint(1, 4))]
        a, b = (random_tensor(broadcasting_to(shape, rng), torch.float32, rng) for _ in range(2))
        assert ops.add.definition.output_specs(workload_of(ops.add, a, b))["out"] == TensorSpec.of(a + b)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    shape=st.tuples(SIZES, SIZES, SIZES).filter(lambda shape: shape[0] * shape[1] * shape[2] < 2**35),
    kept=st.tuples(*[st.booleans()] * 3),
    dtype=st.sampled_from(["float16", "float32"]),
)
def test_any_size_has_a_valid_default(shape, kept, dtype):
    small = tuple(size if keep else 1 for size, keep in zip(shape, kept, strict=True))
    values = {
        "input": TensorSpec(shape, dtype),
        "other": TensorSpec(small, dtype),
        "alpha": 1,
        "shape": small,
        "scale": 1,
    }
    for op in (ops.add.definition, sum_to_shape.definition):
        for device in (A100, H100, choose("cpu")):
            assert op.accepts(op.default_config(op.workload(values), device), op.workload(values), device)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_cpu_kernel_starts_threads_only_if_it_is_parallel(parallel, shared_cache):
    op, workload = ops.add.definition, workload_of(ops.add, torch.ones(99, 1001), torch.ones(99, 1))
    request = request_for(
        op, workload, {**op.default_config(workload, choose("cpu")), "parallel": parallel}, choose("cpu")
    )
    assert ("omp parallel" in kernels.obtain(request, Binaries(shared_cache)).binary.source) == parallel


def test_many_batch_sizes_share_one_generic_kernel(device, cache, monkeypatch):
    monkeypatch.setattr(allowance, "PER_OP", 0)
    bias = torch.randn(24, device=device)
    with pytest.warns(autotune.AutotuneWarning, match="a kernel for any shape"):  # noqa: PT031
        for rows in range(2, 200, 7):
            x = torch.randn(rows, 24, device=device)
            assert torch.equal(ops.add(x, bias), x + bias)
    assert len(list(cache.glob("binaries/*.json"))) == 1


@pytest.mark.parametrize("generic", [False, True], ids=["for one shape", "generic"])
@pytest.mark.huge
def test_past_two_to_the_31_elements(generic, device, shared_cache):
    column = torch.randint(100, (2**16 + 3, 1), dtype=torch.uint8, device=device)
    row = torch.randint(100, (2**15 + 5,), dtype=torch.uint8, device=device)
    request = random_request(ops.add, (column, row), choose(device), random.Random(0), generic)
    (table,) = make_launch(request, kernels.obtain(request, Binaries(shared_cache)))(column, row, 1)
    assert table.numel() > 2**31
    assert all(torch.equal(part, own + row) for part, own in zip(table.split(4096), column.split(4096), strict=True))
    assert torch.equal(ops.neg(table).view(-1)[-(2**24) :], -table.view(-1)[-(2**24) :])
    assert torch.equal(ops.neg(table[:: 2**12 + 1, 1::999]), -table[:: 2**12 + 1, 1::999])


@pytest.mark.parametrize(
    ("shape", "small"),
    [
        ((2**31 + 5,), ()),
        ((2, 2**31), (2**31,)),
        ((3, 2**31 + 8), (3, 1)),
        ((3, 2**31 + 8), (2**31 + 8,)),
        ((2**31 + 1, 3), (3,)),
    ],
    ids=str,
)
def test_every_strategy_lowers_past_two_to_the_31_elements(shape, small):
    from autotune.backends.lowering import lower

    values = {"input": TensorSpec(shape, "float16"), "other": TensorSpec(small, "float16"), "alpha": 1}
    for op, device in itertools.product((ops.add.definition, sum_to_shape.definition), (H100, choose("cpu"))):
        workload = op.workload(values | {"shape": small, "scale": 1})
        for config in (op.default_config(workload, device), list(op.space(workload, device))[-1]):
            params = lower(request_for(op, workload, config, device).program).descriptor["params"]
            assert list(shape) in [param.get("shape") for param in params]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**16 + 3, 1), (2**15 + 8,)], ids=["rows", "columns"])
@pytest.mark.huge
def test_a_sum_of_over_two_to_the_31_elements(shape):
    x = torch.randn(2**16 + 3, 2**15 + 8, dtype=torch.float16, device="cuda")
    torch.testing.assert_close(sum_to_shape(x, shape), x.sum_to_size(shape), rtol=2e-3, atol=0.01)
