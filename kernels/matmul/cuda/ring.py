"""The product on the main loop that it shares with convolutions: see kernels/pieces/hopper."""

from typing import Any

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.hopper import loop, results
from ...pieces.hopper.tiling import Tiling
from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import PrimFunc
from ..operands import Epilogue
from ..problem import Matrix, Problem, Specs, Vector
from .ring_configs import product_of


def ring(workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    problem, specs = Problem.of(workload), Specs.of(workload)
    tiling = Tiling.of(product_of(workload), device, knobs)

    @T.prim_func
    def main(
        addend: tensor(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: tensor(specs.left),  # (m, k)
        right: tensor(specs.right),  # (k, n)
        bias: tensor(specs.bias),  # of linear: (n,)
        out: tensor(specs.out),  # (m, n)
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.is_split else ABSENT,
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        formula = Epilogue(problem, out, addend, bias, beta, alpha)
        epilogue = results.Epilogue(
            outputs=[results.as_output(out, problem.rows, problem.columns)],
            inputs=[results.Input(formula.addend, *_strides_of(problem.addend))] if problem.addend else [],
            function=lambda total, added=None: [formula.result(total, added)],
        )
        loop.multiply(tiling, left, [right], epilogue, partials)

    return main


def _strides_of(addend: Matrix | Vector) -> tuple[int, int]:
    return (addend.down, addend.across) if isinstance(addend, Vector) else (addend.pitch, 1)
