"""Rotary embedding and the activations, beyond what the conformance tests draw."""

import pytest
import torch
import torch.nn.functional as F
from calls.transformer import by_matrix
from helpers import entries
from torch.testing import assert_close

import autotune
from autotune import TensorSpec, ops


def heads(batch, length, device="cpu"):
    return torch.randn(batch, length, 3, 16, device=device).transpose(1, 2), *torch.randn(2, length, 16, device=device)


def test_batches_and_lengths_share_a_rotary_kernel(device):
    for batch, length in ((2, 5), (3, 6), (4, 7), (3, 8), (4, 5)):
        arguments = heads(batch, length, device)
        assert_close(found := ops.rotary_embedding(*arguments), by_matrix(*arguments))
        assert found.stride() == arguments[0].stride()
    assert "batch from 3 to 4, rows from 5 to 8" in autotune.explain(ops.rotary_embedding, *arguments).reason


def test_a_stride_that_depends_on_the_length_keeps_it_fixed():
    def dynamic_sizes(batch):
        sliced, table = TensorSpec((batch, 9, 3, 16), "float32", (864, 96, 16, 1)), TensorSpec((9, 1, 16), "float32")
        op = ops.rotary_embedding.definition
        varied = op.varied(op.workload({"input": sliced, "cos": table, "sin": table, "interleaved": False}))
        return varied and varied.dynamic_sizes

    assert (dynamic_sizes(1), dynamic_sizes(2)) == ({"rows": 9}, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rotary_embedding(x[:, :5], x[:, :5], x[:, :5]), "the last size of input must be even"),
        (lambda x: ops.rotary_embedding(x, x[:, :3], x[:, :3]), "cos must have the last size of input"),
        (lambda x: ops.rotary_embedding(x[0], x[0], x), "sin must have the last size of input, and broadcast to it"),
        (lambda x: ops.gelu(x, approximate="erf"), "approximate must be 'none' or 'tanh'"),
        (lambda x: ops.silu(x.long()), "input must be a floating-point tensor"),
        (lambda x: ops.silu_and_mul(x, x[0]), "other must have the shape of input"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises(autotune.ArgumentError, match=message):
        call(torch.randn(4, 6))


def test_empty_tensors_and_in_place():
    assert ops.rotary_embedding(*heads(2, 0)).shape == (2, 3, 0, 16)
    assert ops.gelu_and_mul(torch.empty(0, 4), torch.empty(0, 4)).shape == (0, 4)
    with autotune.configure(on_miss="torch", allow_torch=True):
        x = torch.randn(8, requires_grad=True)
        ops.silu(result := x * 1, inplace=True)
        assert_close(*((each, torch.autograd.grad(each.sum(), x)) for each in (result, F.silu(x))))


def test_a_fused_function_may_use_the_activations():
    def function(x, y):
        return F.gelu(x, approximate="tanh") * ops.silu(y) - ops.gelu(y) + F.silu(x)

    x, y = torch.randn(2, 100) * 3
    expected = F.gelu(x, approximate="tanh") * F.silu(y) - F.gelu(y) + F.silu(x)
    assert_close(autotune.fuse(function)(x, y), expected)


def test_tileops_rows_and_classes(tmp_path):
    (file := tmp_path / "tileops.yaml").write_text(
        """
        GeluTanhAndMulFwdOp:
          signature: {forall: {M: Dim, N: Dim, T: DType}, inputs: {x: {dtype: T, shape: "[M, 2 * N]"}}}
          workloads: [{M: 4, N: 6, dtype_cases: [{T: float16}]}]
        RopeNonNeoxFwdOp:
          workloads: [{batch: 2, seq_len: 9, num_heads: 3, head_dim: 8, layout: 2d, dtypes: [bfloat16]}]
        """
    )
    gated, rotary = (entry.workload for entry in entries(file))
    assert (gated["approximate"], gated["other"]) == ("tanh", TensorSpec((4, 6), "float16", (12, 1), align=4))
    assert (rotary["interleaved"], rotary["input"].shape, rotary["sin"].shape) == (True, (2, 9, 3, 8), (9, 1, 8))
    with autotune.configure(on_miss="torch", allow_torch=True):
        x = torch.randn(4, 12)
        assert_close(ops.GeluTanhAndMulFwdOp()(x), F.gelu(x[:, :6], approximate="tanh") * x[:, 6:])
        assert_close(ops.GeluFwdOp(approximate="tanh")(x), F.gelu(x, approximate="tanh"))
