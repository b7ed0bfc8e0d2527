"""Whatever the sizes and layouts, there is a valid default, and what is read in place is read rightly."""

import pytest
import torch
from autotune_kernels.matmul import layouts
from autotune_kernels.matmul.problem import Matrix
from helpers import A100, H100, request_for, workload_of
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import TensorSpec, ops
from autotune.core.device import choose

ADDMM = ops.addmm.definition
SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([2**power for power in range(15)]))


def workload_for(rows, depth, columns, dtype="float16", transposed=(False, False), tf32=False):
    def matrix(shape, turned=False):
        return TensorSpec(shape, dtype, (1, shape[0]) if turned else None)

    operands = {"mat1": matrix((rows, depth), transposed[0]), "mat2": matrix((depth, columns), transposed[1])}
    return ADDMM.workload({"input": matrix((rows, columns)), **operands, "beta": 1, "alpha": 1, "tf32": tf32})


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    sizes=st.tuples(SIZES, SIZES, SIZES),
    dtype=st.sampled_from(["float16", "float32"]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    tf32=st.booleans(),
)
def test_any_size_has_a_valid_default(sizes, dtype, transposed, tf32):
    workload = workload_for(*sizes, dtype, transposed, tf32)
    for device in (A100, H100, choose("cpu", threads=1), choose("cpu", threads=6)):
        assert ADDMM.accepts(ADDMM.default_config(workload, device), workload, device)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(axes=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 3, 4, 6, 9])), min_size=1, max_size=3))
def test_a_matrix_addresses_the_elements_of_its_tensor(axes):
    tensor = torch.arange(99).as_strided(*zip(*axes, strict=True))
    if matrix := Matrix.of(TensorSpec.of(tensor)):
        runs = matrix.pitch * torch.arange(matrix.height)[:, None] + torch.arange(matrix.width)
        assert torch.equal(runs.t() if matrix.transposed else runs, tensor.reshape(-1, tensor.shape[-1]))


def test_transposed_and_sliced_operands_are_not_copied():
    left, right = torch.empty(80, 48).half().t(), torch.empty(64, 96).half()[:, :80].t()
    workload = workload_of(ops.addmm, torch.empty(64).half(), left, right)
    assert layouts.on_cpu(workload) == layouts.for_vectors(workload) == layouts.for_tma(workload) == {}


def test_float32_uses_tensor_cores_only_with_tf32():
    for tf32, strategies in ((False, ["fma"]), (True, ["ring", "hopper", "mma"])):
        assert [each.name for each in ADDMM.serving(workload_for(64, 64, 64, "float32", tf32=tf32), H100)] == strategies


def test_only_tma_covers_more_than_two_to_the_31_elements():
    workload = workload_for(2**21 + 8, 1024, 1032)
    assert [[each.name for each in ADDMM.serving(workload, device)] for device in (H100, A100)] == [["hopper"], []]


@pytest.mark.parametrize("columns", [256, 301], ids=["whole", "ragged"])
def test_the_cpu_kernel_uses_threads(columns):
    from autotune.backends.lowering import lower

    workload, device = workload_for(101, 70, columns, "float32"), choose("cpu", threads=4)
    config = ADDMM.default_config(workload, device)
    script = lower(request_for(ADDMM, workload, config, device).program).device_module.script()
    assert script.count("T.parallel(") == 1 + (columns % config["columns"] > 0)
