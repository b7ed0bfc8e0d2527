"""The plainest kernels, for tests that are about what happens around a kernel."""

import tilelang.language as T
import torch
from helpers import request_for

import autotune
from autotune.core.device import choose
from autotune.core.workload import TensorSpec


def mapped(x, formula, block=1, prelude=None, result=None):
    """`out[i] = formula(x[i])`, which leaves out a last block that is not whole."""
    size, source, result = x.numel, x.dtype, result or x.dtype

    @T.prim_func
    def main(x: T.Tensor((size,), source), out: T.Tensor((size,), result)):
        with T.Kernel(size // block, threads=1, prelude=prelude) as tile:
            for i in T.serial(block):
                out[tile * block + i] = formula(x[tile * block + i])

    return main


def doubling(kernel, **options):
    """An op of its own, made inside a function: no worker could import it."""

    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    return autotune.op(autotune.Template(kernel, **options))(doubled)


def request_of(function, config=None, device=None, shape=(8,), dtype="float32"):
    op = function.definition
    workload = op.workload({op.names[0]: TensorSpec(shape, dtype)})
    return request_for(op, workload, config or {}, device or choose("cpu"))
