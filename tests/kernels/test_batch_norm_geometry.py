"""Whatever the size, there is a valid default, and the blocks cover each channel exactly."""

import itertools
import math

import pytest
from autotune_kernels.batch_norm.cuda.blocks import grid_blocks, grid_teams
from autotune_kernels.batch_norm.problem import Problem
from helpers import A100, H100, request_for
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import TensorSpec, ops
from autotune.checking.cases import at_other_sizes
from autotune.core.device import choose

SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.sampled_from([2**power for power in range(22)]))


def make_workload(shape, dtype, training, backward):
    op = (ops.batch_norm_backward if backward else ops.batch_norm).definition
    x, vector = TensorSpec(shape, dtype), TensorSpec(shape[1:2], "float32")
    values = dict.fromkeys(op.tensor_names, vector) | {"input": x, "x": x, "grad_out": x, "variance": None}
    return op, op.workload(values | {"training": training, "momentum": 0.1, "eps": 1e-5})


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    shape=st.tuples(SIZES.map(lambda size: size + 1), SIZES, SIZES).filter(lambda s: s[0] * s[1] * s[2] < 2**35),
    dtype=st.sampled_from(["float16", "float32"]),
    training=st.booleans(),
    channels_last=st.booleans(),
    backward=st.booleans(),
)
def test_any_size_has_a_default_and_is_covered(shape, dtype, training, channels_last, backward):
    shape = (shape[0] * shape[2], shape[1]) if channels_last else shape
    op, workload = make_workload(shape, dtype, training, backward)
    for device in (A100, H100, choose("cpu")):
        assert op.accepts(op.default_config(workload, device), workload, device)
        # One config must serve a whole range. Past millions of samples there may be none, and sizes stay fixed.
        if (varied := op.varied(workload)) and math.prod(shape) < 2**24:
            config = op.default_config(varied, device)
            assert all(op.accepts(config, each, device) for each in (varied, *at_other_sizes(op, varied).values()))
    assert op.default_config(workload, H100)["strategy"] != "grid"  # an untuned call never needs the whole card
    for config in op.space(workload, H100, {"strategy": ["grid"]}):
        problem = Problem.of(workload)
        teams = grid_teams(problem, H100, config["block"], config["resident"])
        blocks = grid_blocks(problem, H100, teams, config["threads"], config["resident"])
        assert blocks.splits * teams <= H100.units * config["resident"]  # or the launch would fail
        assert (blocks.splits - 1) * blocks.span < blocks.positions <= blocks.splits * blocks.steps * blocks.threads


@pytest.mark.parametrize("shape", [(2, 64, 8192, 8192), (2, 1, 2**32), (3, 2**23, 16, 16), (2**22 + 3, 1030)], ids=str)
def test_every_strategy_lowers_past_two_to_the_31_elements(shape):
    from autotune.backends.lowering import lower

    for backward, training, device in itertools.product((False, True), (False, True), (H100, choose("cpu"))):
        op, workload = make_workload(shape, "float16", training, backward)
        for branch in op.space(workload, device).branches:
            for config in itertools.islice(branch, 1):
                params = lower(request_for(op, workload, config, device).program).descriptor["params"]
                assert list(shape) in [param.get("shape") for param in params]
