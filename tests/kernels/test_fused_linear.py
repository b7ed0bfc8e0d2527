"""Linear layers with an epilogue, as users call them. test_hopper_loop.py checks the CUDA kernels' configs."""

import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.matmul.cuda.fused import LOGITS
from conformance import build_together, prebuild
from helpers import H100, request_for, served_by, workload_of
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.definition.calling import call_by_name
from autotune.store.binaries import Binaries

FUNCTIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def calls(activation, **options):
    """Each op, its tensors, and the same in PyTorch."""

    def tensors(**shapes):
        return {name: torch.randn(shape, **options).div(4).requires_grad_() for name, shape in shapes.items()}

    function, common = FUNCTIONS[activation], {"input": (3, 50, 72), "weight": (136, 72)}
    given = tensors(**common, bias=(136,), residual=(3, 50, 136))
    plain = function(F.linear(given["input"], given["weight"], given["bias"])) + given["residual"]
    yield ops.linear_activation, given, plain
    given = tensors(**common, up_weight=(136, 72))
    gate, up = (F.linear(given["input"], given[name]) for name in ("weight", "up_weight"))
    yield ops.linear_glu, given, function(gate) * up


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_the_backward_pass_gives_autograds_gradients(activation, saves):
    for function, given, expected in calls(activation, dtype=torch.float64):
        op, grad_out = function.definition, torch.randn_like(expected)
        wanted = dict(zip(given, torch.autograd.grad(expected, list(given.values()), grad_out), strict=True))
        with torch.no_grad(), autotune.configure(allow_torch=True):
            facts = dict(zip(op.output_names, op.reference(**given, activation=activation, saves=saves), strict=True))
            assert_close(facts["out"], expected)
            facts |= {**given, "grad_out": grad_out, "activation": activation}
            facts["shapes"] = {name: each.shape for name, each in given.items()}
            facts["strides"] = {name: each.stride() for name, each in given.items()}
            for needs in (set(given), *({name} for name in given)):
                assert_close(
                    call_by_name(op.backward, facts | {"needs": needs}), {name: wanted[name] for name in needs}
                )


def test_pytorch_serves_until_they_are_tuned(cache):
    with autotune.configure(allow_torch=True):
        for function, given, expected in calls("gelu"):
            actual = function(**given, activation="gelu")
            assert_close(actual, expected)
            assert_close(*(torch.autograd.grad(each.sum(), list(given.values())) for each in (actual, expected)))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"activation": "tanh"}, "activation must be one of identity, relu"),
        ({"weight": torch.ones(8)}, "weight must be a matrix"),
        ({"weight": torch.ones(6, 7)}, "cannot be multiplied"),
        ({"bias": torch.ones(1)}, r"bias must be float32\[6\]"),
        ({"residual": torch.ones(4, 6).half()}, r"residual must be float32\[4, 6\]"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        ops.linear_activation(**{"input": torch.ones(4, 8), "weight": torch.ones(6, 8)} | changed)


@pytest.mark.parametrize("activation", LOGITS)
def test_the_kernels_curves_are_the_activations(activation):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.logspace(1, 38, 200), -torch.logspace(1, 38, 200)])
    series = torch.full_like(x, LOGITS[activation][-1])
    for coefficient in reversed(LOGITS[activation][:-1]):
        series = series * (x * x) + coefficient
    assert_close(x * (x * series).sigmoid(), FUNCTIONS[activation](x.double()).float(), rtol=1e-6, atol=4e-6)


def test_empty_tensors_give_what_pytorch_does():
    bias, weight = torch.randn(6), torch.ones(6, 8)
    assert ops.linear_activation(torch.ones(0, 8), weight, bias).shape == (0, 6)
    assert_close(ops.linear_glu(torch.ones(4, 0), weight[:, :0], weight[:, :0]), torch.zeros(4, 6))
    with autotune.configure(allow_torch=True, on_miss="torch"):
        assert_close(ops.linear_activation(torch.ones(4, 0), weight[:, :0], bias), F.gelu(bias).expand(4, 6))


def leaky(x, weight, bias, scale, keep, shift, slope=0.1):
    y = F.linear(x, weight, bias)
    return torch.where(keep, torch.where(y > 0, y, slope * y) * scale, 0) + shift


def gated(x, gate, gate_bias, up, by_row, offset):
    return F.linear(x, gate, gate_bias).tanh() * F.linear(x, weight=up) * by_row + offset


def own_calls(device, dtype):
    """Operands for each column, for each element, for some of the rows, for each row, and for all."""

    def drawn(*shapes):
        return [torch.randn(each, device=device, dtype=dtype).div(4).requires_grad_() for each in shapes]

    keep = torch.rand(3, 50, 136, device=device) > 0.3
    yield leaky, [*drawn((3, 50, 72), (136, 72), (136,), (136,)), keep, *drawn((3, 1, 136)), 0.3]
    yield gated, drawn((150, 72), (136, 72), (136,), (136, 72), (150, 1), ())


FUSED = {each: autotune.fuse(each) for each in (leaky, gated)}


def test_any_function_can_follow_a_product(device):
    dtype, tolerance = (torch.float16, 2e-2) if device == "cuda" else (torch.float32, 1e-4)
    found = list(own_calls(device, dtype))
    prebuild(lambda: [FUSED[function](*arguments) for function, arguments in found], device)
    for function, arguments in found:
        actual, served = served_by(lambda: FUSED[function](*arguments))  # noqa: B023
        assert served == {"default": 1}
        wide = [each.double() if getattr(each, "requires_grad", False) else each for each in arguments]
        expected, leaves = function(*wide), [each for each in arguments if getattr(each, "requires_grad", False)]
        assert_close(actual, expected.to(dtype), rtol=tolerance, atol=tolerance)
        seed = torch.randn_like(actual) / 4
        with autotune.configure(allow_torch=True, on_miss="torch"):  # other tests have the kernels that it calls
            gradients = torch.autograd.grad(actual, leaves, seed)
        assert_close(gradients, torch.autograd.grad(expected, leaves, seed.double()), rtol=tolerance, atol=tolerance)


@pytest.mark.nvcc
def test_a_function_is_built_into_the_hopper_loop(tmp_path):
    requests = []
    for function, arguments in own_calls("meta", torch.bfloat16):
        op, workload = FUSED[function].definition, workload_of(FUSED[function], *arguments, saves=True)
        requests.append(request_for(op, workload, op.default_config(workload, H100), H100))
    build_together(requests, tmp_path)
    assert all(map(Binaries(tmp_path).find, requests))


def test_autocast_lowers_only_the_operands_of_the_product(cache):
    for function, arguments in own_calls("cpu", torch.float32):
        with torch.autocast("cpu"), autotune.configure(allow_torch=True):
            assert_close(FUSED[function](*arguments), function(*arguments), rtol=0, atol=0)


def test_a_function_of_no_depth_is_that_of_its_bias(cache):
    op, bias = autotune.fuse(lambda x, weight, bias: ops.linear(x, weight, bias).exp()), torch.randn(6)
    with autotune.configure(allow_torch=True):
        assert_close(op(torch.ones(4, 0), torch.ones(6, 0), bias), bias.exp().expand(4, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: F.linear(x.relu(), w), "linear must come first"),
        (lambda x, v, w: F.linear(F.linear(x, v), w), "linear must come first"),
        (lambda x, y, w, v: F.linear(x, w) + F.linear(y, v), "two that have the same input"),
        (lambda x, u, v, w: F.linear(x, u) + F.linear(x, v) + F.linear(x, w), "only one call of linear"),
        (lambda x, w: F.linear(x, w) + x, "x is an operand of linear and is used again"),
        (lambda x, w: x @ w, "unlike F.linear"),
        (lambda x, w, saves: F.linear(x, w) + saves, "cannot have an argument 'saves'"),
    ],
)
def test_what_is_no_epilogue_is_refused(function, message):
    with pytest.raises((autotune.UnsupportedError, autotune.DefinitionError), match=message):
        autotune.fuse(function)


def test_an_operand_may_not_enlarge_the_product():
    _, (x, *rest, by_row, offset) = list(own_calls("cpu", torch.float32))[1]
    with pytest.raises(autotune.ArgumentError, match=r"by_row of shape \[2, 150, 1\] cannot be expanded"):
        FUSED[gated](x, *rest, by_row.expand(2, -1, -1), offset)
