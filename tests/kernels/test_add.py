"""`add`: promotion, numbers, errors, and PyTorch's features."""

import itertools

import pytest
import torch
from conformance import Call, check_all
from helpers import workload_of
from torch.testing import assert_close

import autotune
from autotune import ops

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]


def values(shape, dtype, device):
    return torch.randint(-120, 120, shape, device=device).to(dtype)


def test_the_results_dtype_is_torchs():
    kinds = list(itertools.product([*DTYPES, torch.float64, torch.complex64], [(), (3,)]))
    for pair in itertools.product(kinds, kinds):
        a, b = (torch.ones(shape, dtype=dtype) for dtype, shape in pair)
        if {a.dtype, b.dtype} != {torch.float16, torch.complex64}:  # PyTorch warns that this result is experimental
            spec = ops.add.definition.output_specs(workload_of(ops.add, a, b))["out"]
            assert spec.torch_dtype == torch.result_type(a, b), pair


def test_mixed_dtypes_and_wrapping_integers(device):
    pairs = [*itertools.pairwise(DTYPES), *((each, each) for each in DTYPES[1:3]), (torch.float32, torch.bool)]
    calls = [
        Call(ops.add, torch.add, (values((3, 40), a, device), values((40,), b, device)), {"alpha": 3}) for a, b in pairs
    ]
    flags = torch.rand(2, 3, 40, device=device) < 0.5
    large = torch.full((3, 40), 2**62 + 1, device=device)
    calls += [
        Call(ops.add, torch.add, tuple(flags)),
        Call(ops.add, torch.add, (large, large // 2**61), {"alpha": 2**60 + 1}),
    ]
    check_all(calls, device)


def test_numbers_on_either_side(device):
    integers, halves = values((50,), torch.int32, device), values((50,), torch.float16, device)
    pairs = [
        (integers, 7),
        (integers, 0.5),
        (halves, True),
        (2, integers),
        (2.5, halves),
        (halves[0], 2),
        (2.5, halves[0]),
    ]
    pairs += [(integers[0], 7), (halves, torch.tensor(0.25)), (torch.tensor(3), integers)]
    check_all((Call(ops.add, torch.add, pair, {"alpha": -2}) for pair in pairs), device)


def test_a_number_keeps_its_precision_beside_float64():
    zeros = torch.zeros(1, dtype=torch.float64)
    with autotune.configure(allow_torch=True):
        assert ops.add(0.1, zeros).item() == ops.add(zeros, 0.1).item() == 0.1


def test_alpha_builds_nothing_and_an_empty_result_has_zero_gradients(device, cache):
    a, b = torch.randn(2, 33, device=device)
    for alpha in (1, 0.25, -3):
        assert_close(ops.add(a, b.clone(), alpha=alpha), a + alpha * b)
    assert len(list(cache.glob("binaries/*.json"))) == 1
    result = ops.add(a.new_empty(0, 33), b.requires_grad_())
    assert result.shape == (0, 33)
    assert torch.equal(torch.autograd.grad(result.sum(), b)[0], torch.zeros_like(b))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2)), {}, r"input \[2, 3\] and other \[2\] do not broadcast"),
        ((torch.ones(2).int(), torch.ones(2).int()), {"alpha": 0.5}, "alpha must be an integer"),
        ((torch.ones(2), "1"), {}, "other must be a tensor, not str"),
        ((1, 2), {}, "input must be a tensor, not int"),
        ((torch.ones(2), torch.ones(2, device="meta")), {}, "on one device"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        ops.add(*arguments, **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic, device):
    def step(add, sigmoid, x, bias):
        return sigmoid(add(add(x, bias, alpha=2), 0.5))

    torch.compiler.reset()
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 9), (9,)))
    compiled = torch.compile(
        lambda: step(ops.add, ops.sigmoid, x, bias), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    results = compiled(), step(torch.add, torch.sigmoid, x, bias)
    assert_close(*((each, torch.autograd.grad(each.square().sum(), (x, bias))) for each in results))
