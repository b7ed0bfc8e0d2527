"""The matrix products on a card: every layout under every strategy, fixed sums, and full sizes."""

import itertools
import random

import pytest
import torch
from conformance import check_requests
from helpers import request_for
from torch.testing import assert_close

import autotune
from autotune import ops
from autotune.core.device import choose
from autotune.manifest.rows import workloads_of
from autotune.runtime import kernels
from autotune.runtime.launch import make_launch
from autotune.store.binaries import Binaries

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tf32"), [("bfloat16", False), ("float32", True), ("float32", False)])
def test_each_strategy_reads_each_layout(dtype, tf32, cache):
    op, device, rng, requests = ops.addmm.definition, choose("cuda"), random.Random(0), []
    sizes = [(1800, 200, 2504), (13, 2001, 333), (264, 72, 136), (130, 1000, 64)]
    for (m, k, n), (trans_a, trans_b) in zip(sizes, itertools.product([False, True], repeat=2), strict=True):
        row = {"m": m, "k": k, "n": n, "trans_a": trans_a, "trans_b": trans_b, "dtypes": [dtype], "tf32": tf32}
        (workload,) = workloads_of(op, row | {"input_shape": rng.choice([[m, n], [m, 1], [n]])})
        for branch in op.space(workload, device).branches:
            # `ring` exists on some cards only, and must not change which tensors are drawn next.
            drawing = random.Random(m) if branch.knobs["strategy"] == ["ring"] else rng
            requests += [request_for(op, workload, config, device) for config in drawing.sample(list(branch), 2)]
    check_requests(requests, cache)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (True, False)])
def test_each_strategy_rounds_to_tf32(trans_a, trans_b, cache):
    """A product with the identity shows each operand as the tensor cores got it."""
    op, device, size, rng = ops.mm.definition, choose("cuda"), 256, random.Random(0)
    row = {"m": size, "k": size, "n": size, "trans_a": trans_a, "trans_b": trans_b, "dtypes": ["float32"], "tf32": True}
    (workload,) = workloads_of(op, row)
    values, identity = torch.randn(size, size, device="cuda"), torch.eye(size, device="cuda")
    values.view(torch.int32).bitwise_or_(1)  # no ties
    rounded = ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    special = torch.ones(size, size, device="cuda")
    special.view(torch.int32)[:4, 0] = torch.tensor([0x7F800000, -0x800000, 0x7FFFFFFF, -1])  # inf, -inf and two NaNs

    def product(config, *operands):
        request, specs = request_for(op, workload, config, device), workload.present.values()
        laid_out = (spec.empty("cuda").copy_(each) for spec, each in zip(specs, operands, strict=True))
        return make_launch(request, kernels.obtain(request, Binaries(cache)))(*laid_out)[0]

    for branch in op.space(workload, device).branches:
        for config in rng.sample(list(branch), 3):
            assert torch.equal(product(config, values, identity), rounded), config
            assert torch.equal(product(config, identity, values), rounded), config
            assert_close(product(config, special, torch.ones_like(special))[:, 0], special.sum(1), equal_nan=True)


def test_split_sums_are_the_same_in_every_run_and_in_a_graph():
    left, right = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((16, 8192), (8192, 512)))
    assert autotune.explain(ops.mm, left, right).config["splits"] > 1
    first, graph = ops.mm(left, right), torch.cuda.CUDAGraph()
    assert_close(first, (left.double() @ right.double()).half(), rtol=2e-3, atol=2e-2)
    with torch.cuda.graph(graph):
        results = [ops.mm(left, right) for _ in range(8)]
    graph.replay()
    assert all(torch.equal(each, first) for each in results)


@pytest.mark.huge
def test_more_than_two_to_the_31_elements():
    if choose("cuda").arch != "sm_90a":
        pytest.skip("needs Hopper")
    left, right = (
        torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((2**21 + 5, 1032), (1032, 1032))
    )
    result = ops.addmm(left, left, right)
    for part in (slice(300), slice(-300, None)):
        assert_close(
            result[part],
            torch.addmm(left[part].float(), left[part].float(), right.float()).half(),
            rtol=2e-3,
            atol=2e-2,
        )
