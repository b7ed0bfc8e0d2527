"""A channels-last convolution or one of its gradients on Hopper, on the main loop in kernels/pieces/hopper.

TMA gathers the pixels under each tap and fills in the padding, so no thread computes an address.
`im2col_configs.py` says which product each direction is.
"""

import math
from typing import Any

import tilelang.language as T

from autotune import Device, Workload

from ....pieces.hopper import loop
from ....pieces.hopper.results import Epilogue, Input, as_output
from ....pieces.hopper.tiling import Tiling
from ....pieces.signatures import ABSENT, tensor
from ....pieces.types import Buffer, PrimFunc
from ...problem import problem_of
from .im2col_configs import product_of, tensors_of


def im2col(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    problem = problem_of(workload)
    tiling, specs = Tiling.of(product_of(problem), device, knobs), list(tensors_of(problem).values())

    @T.prim_func
    def main(
        left: tensor(specs[0]),  # the input; for a gradient, grad_out
        right: tensor(specs[1]),  # the weight; for its gradient, the input
        bias: tensor(problem.bias),
        result: tensor(specs[-1]),
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.is_split else ABSENT,
    ) -> None:
        loop.multiply(tiling, left, [right], epilogue_of(tiling, result, bias), partials)

    return main


def epilogue_of(tiling: Tiling, result: Buffer, bias: Buffer) -> Epilogue:
    size, columns = math.prod(map(int, result.shape)), tiling.product.columns
    return Epilogue(
        outputs=[as_output(result, size // columns, columns)],
        inputs=[] if bias is ABSENT else [Input(bias, down=0, across=1)],
        function=lambda total, *added: [sum(added, total)],
    )
