"""Whatever the size, there is a valid default, and sizes past 32 bits lower."""

import math

import pytest
from autotune_kernels.fake_quantize import definition
from autotune_kernels.fake_quantize.cuda import configs
from helpers import A100, H100, request_for
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import TensorSpec, ops
from autotune.core.device import choose

FORWARD = ops.fake_quantize_per_channel_affine.definition
BACKWARD = definition.fake_quantize_learnable_per_channel_affine_backward.definition
SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([2**power for power in range(22)]))


def workload_for(op, shape, dtype):
    x, vector = TensorSpec(shape, dtype), TensorSpec(shape[1:2], "float32")
    values = {"input": x, "grad_out": x, "scale": vector, "zero_point": vector, "grad_factor": 1.0}
    return op.workload(values | {"axis": 1, "quant_min": 0, "quant_max": 255})


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    shape=st.tuples(SIZES, SIZES, SIZES).filter(lambda shape: math.prod(shape) < 2**35),
    dtype=st.sampled_from(["float16", "float32"]),
)
def test_any_size_has_a_default_whose_blocks_cover_it(shape, dtype):
    for op in (FORWARD, BACKWARD):
        workload = workload_for(op, shape, dtype)
        for device in (A100, choose("cpu"), H100):
            config = op.default_config(workload, device)
            assert op.accepts(config, workload, device)
    blocks = configs.blocks_of(workload, *map(config.get, ("threads", "steps", "turns")))
    assert blocks.count < 2**31
    assert blocks.count * blocks.span * (blocks.group or 1) * blocks.width >= math.prod(shape)


def test_the_sums_of_a_million_channels_stay_off_a_threads_stack():
    device = choose("cpu", threads=4)
    for channels, allowed in ((1000, {False, True}), (1_000_000, {False})):
        space = BACKWARD.space(workload_for(BACKWARD, (1, channels, 128), "float32"), device)
        assert {config["parallel"] for config in space} == allowed


@pytest.mark.parametrize(
    ("op", "shape"),
    [(FORWARD, (3, 33, 2**25 + 1)), (BACKWARD, (3, 33, 2**25)), (BACKWARD, (2**22 + 3, 1030))],
    ids=["flat", "planes", "columns"],
)
def test_sizes_past_two_to_the_31_elements_lower(op, shape):
    from autotune.backends.lowering import lower

    workload = workload_for(op, shape, "float16")
    for device in (H100, choose("cpu")):
        params = lower(request_for(op, workload, op.default_config(workload, device), device).program).descriptor[
            "params"
        ]
        assert list(shape) in [param.get("shape") for param in params]
