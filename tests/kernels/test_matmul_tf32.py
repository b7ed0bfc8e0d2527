"""With no card: each TF32 strategy rounds both of its operands, and nothing else."""

import re

import pytest
from helpers import H100, request_for

from autotune import ops
from autotune.manifest.rows import workloads_of


def lowered(strategy, **knobs):
    from autotune.backends.lowering import lower

    op = ops.addmm.definition
    (workload,) = workloads_of(op, {"m": 512, "k": 200, "n": 512, "dtypes": ["float32"], "tf32": True})
    wanted = {"strategy": strategy, "splits": 1, **knobs}
    config = next(each for each in op.space(workload, H100) if wanted.items() <= each.items())
    return lower(request_for(op, workload, config, H100).program)


@pytest.mark.parametrize("cluster", [1, 2])
def test_tma_rounds_the_operands_only(cluster):
    host = lowered("hopper", cluster=cluster).host_module.script()
    types = dict(re.findall(r'call_packed\("__tvm_tensormap_create_tiled", (\w+)_desc, (\d+)', host))
    assert types == {"left": "11", "right": "11", "addend": "7", "out": "7"}  # TFLOAT32 and FLOAT32


def test_mma_rounds_between_each_load_and_its_products():
    steps = re.findall(r'ptx_mma|"matmul_tf32"', lowered("mma").device_module.script())
    assert re.fullmatch(r'(("matmul_tf32"){2}(ptx_mma)+)+', "".join(steps))
