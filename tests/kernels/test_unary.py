"""The unary ops: special values, every 16-bit number, and the rest of PyTorch's signatures."""

import math
import pickle

import pytest
import torch
from autotune_kernels.pointwise.formula.values import UNARY
from autotune_kernels.pointwise.reference import awkward
from calls.pointwise import theirs
from conformance import Call, check_all, prebuild
from helpers import entries, python, served_by, write_manifest
from torch.testing import assert_close

import autotune
from autotune import ops

EXACT = ("abs", "ceil", "floor", "neg", "reciprocal", "round", "trunc")


def every_value(dtype, device):
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    patterns = torch.randint(-(2**31), 2**31, (2**14,), device=device).to(torch.int32).view(dtype)
    ordinary = torch.randn(2**15, device=device) * 3
    return torch.cat([patterns, awkward(torch.randn(2**14, device=device)), ordinary])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_all_kinds_of_value_come_out_as_in_torch(dtype, device):
    x = every_value(dtype, device)
    prebuild(lambda: [getattr(ops, name)(x) for name in UNARY], device)
    for name in UNARY:
        ours, expected = getattr(ops, name)(x), theirs(name)(x)
        if name in ("cosh", "sinh", "lgamma"):  # PyTorch's vector code overflows a little before the result does
            expected = theirs(name)(x.double()).to(dtype)
        exact = {"rtol": 0, "atol": 0} if name in EXACT else {}
        assert_close(ours, expected, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}", **exact)
        zeros = (expected == 0) & ((x == 0) | (name in EXACT)) & (name not in ("relu", "isnan"))
        assert torch.equal(ours[zeros].signbit(), expected[zeros].signbit()), name


def test_denormals_are_kept_by_kernels_and_afterwards(device):
    tiny = torch.full((2**16,), 1e-40, device=device)
    for name in ("abs", "sin", "tanh", "expm1", "log1p", "asin", "relu"):
        assert torch.equal(getattr(ops, name)(tiny), tiny), name
    assert_close(ops.log(tiny), torch.full_like(tiny, math.log(1e-40)))
    assert float(tiny[0].cpu() / 2) > 0


def test_gradients_at_kinks_poles_and_special_values(device):
    x = awkward(torch.randn(4096, device=device)).requires_grad_()
    # At NaN, PyTorch's gradient of hardswish depends on the element's position.
    inputs = dict.fromkeys(UNARY, x) | {"hardswish": x.detach().nan_to_num(0, math.inf, -math.inf).requires_grad_()}
    check_all((Call(getattr(ops, name), theirs(name), (inputs[name],)) for name in UNARY), device)


def test_integers_and_bools(device):
    integers = torch.arange(-128, 128, device=device)
    cases = [("abs", torch.int8), ("neg", torch.uint8), ("relu", torch.int64), ("ceil", torch.int32)]
    cases += [("sigmoid", torch.int16), ("isnan", torch.int32), ("exp", torch.bool)]
    check_all((Call(getattr(ops, name), theirs(name), (integers.to(dtype),)) for name, dtype in cases), device)


def test_rounding_to_decimals_and_tensors_with_one_element_or_none(device):
    x = torch.randn(999, device=device) * 300
    calls = [Call(ops.round, torch.round, (x,), {"decimals": each}, {"rtol": 0, "atol": 0}) for each in (2, -1)]
    shapes = [(), (1, 1), (0,), (3, 0, 2)]
    calls += [Call(ops.tanh, torch.tanh, (torch.randn(each, device=device, requires_grad=True),)) for each in shapes]
    check_all(calls, device)


def test_out_and_inplace(device):
    x = torch.randn(2**16, device=device)
    out = torch.empty(0, device=device, dtype=torch.float64)
    assert ops.exp(x, out=out) is out
    assert_close(out.float(), x.exp())
    with pytest.raises(autotune.ArgumentError, match=r"cannot take torch\.float32"):
        ops.exp(x, out=out.long())
    with pytest.raises(autotune.ArgumentError, match="out= has no gradient"):
        ops.exp(x.requires_grad_(), out=out)
    for name in ("relu", "hardswish"):
        ours, expected = x * 3, x * 3
        assert getattr(ops, name)(ours, inplace=True) is ours
        theirs(name)(expected, inplace=True)
        assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in (ours, expected)))


def test_what_no_kernel_covers_is_left_to_torch():
    x = torch.randn(5, dtype=torch.float64)
    with pytest.raises(autotune.UnsupportedError, match="no cpu template"):
        ops.exp(x)
    with autotune.configure(allow_torch=True):
        result, sources = served_by(lambda: ops.exp(x))
        assert (torch.equal(result, x.exp()), sources) == (True, {"torch": 1})
        with pytest.raises(RuntimeError, match="bool"):
            ops.neg(x > 0)
    with pytest.raises(autotune.ArgumentError, match="input must be a tensor, not list"):
        ops.exp([1.0])


def test_a_lazily_negated_view_does_not_share_a_plan_with_the_plain_one():
    z = torch.randn(64, dtype=torch.complex64)
    with autotune.configure(allow_torch=True):
        assert served_by(lambda: assert_close(ops.exp(z.imag), z.imag.exp()))[1] == {"default": 1}
        assert served_by(lambda: assert_close(ops.exp(z.conj().imag), (-z.imag).exp()))[1] == {"torch": 1}


def test_a_second_derivative_is_refused():
    x = torch.randn(2**16, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.exp(x), x, torch.ones(2**16), create_graph=True)
    with pytest.raises(autotune.UnsupportedError, match="unary_backward declares no backward"):
        gradient.sum().backward()


def test_tileops_names(tmp_path):
    x = torch.randn(2**16)
    assert_close(ops.Log1pFwdOp()(x), x.log1p(), equal_nan=True)
    assert_close(pickle.loads(pickle.dumps(ops.AddFwdOp(alpha=2)))(x, x), 3 * x)
    assert ops.ReluFwdOp(inplace=True)(x) is x
    assert pickle.loads(pickle.dumps(ops.isnan)) is ops.isnan
    (entry,) = entries(
        write_manifest(tmp_path, "IsnanFwdOp", {"input_shape": [4], "dtypes": ["float16"], "label": "a"})
    )
    assert entry.op is ops.isnan.definition


def test_a_built_kernel_runs_without_tilelang_or_dynamo(shared_cache):
    ops.exp(torch.randn(2**16))
    code = """
        import json, sys, torch
        from autotune import ops
        total = float(ops.exp(torch.zeros(2**16)).sum())
        print(json.dumps([total, list({"tilelang", "torch._dynamo"} & {*sys.modules})]))
    """
    assert python(code, AUTOTUNE_CACHE_DIR=str(shared_cache), AUTOTUNE_ALLOW_TORCH="0") == [2**16, []]
