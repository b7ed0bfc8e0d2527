"""`linear_activation` and `linear_glu` as users call them. test_hopper_loop.py checks their kernels."""

import pytest
import torch
import torch.nn.functional as F
from autotune_kernels.matmul.cuda.fused import LOGITS
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.definition.calling import call_by_name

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


def test_pytorch_serves_where_there_is_no_kernel():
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
    with autotune.configure(allow_torch=True):
        assert_close(ops.linear_activation(torch.ones(4, 0), weight[:, :0], bias), F.gelu(bias).expand(4, 6))
