"""`ring`, with a formula for its epilogue and perhaps two weights."""

import math
from functools import partial, reduce
from typing import Any

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.hopper import loop
from ...pieces.hopper.results import Epilogue, as_output
from ...pieces.hopper.tiling import Tiling
from ...pieces.signatures import ABSENT
from ...pieces.types import Expr, PrimFunc
from ...pointwise.formula.c_math import SOURCE
from ...pointwise.formula.values import GELU_CUBIC, GELU_LINEAR
from ...pointwise.signature import declare_scalars
from .. import fused_kernel
from ..epilogues import FusedProduct
from .ring_configs import product_of

# The smooth activations are `x * sigmoid(p(x))`. These are the coefficients of x, x**3 and so on in `p`.
LOGITS = {
    "silu": (1.0,),
    "gelu_tanh": (GELU_LINEAR, GELU_CUBIC),
    "gelu": (1.595704049, 7.287864613e-2, -2.286719489e-4, -6.386519096e-5, 2.346696875e-6),  # a fit: right to 4e-6
}


def ring(fused: FusedProduct, workload: Workload, device: Device, **knobs: Any) -> PrimFunc:
    tiling, names = Tiling.of(product_of(fused.plain(workload)), device, knobs), fused.outputs(workload)

    def quickly(*values: Expr) -> list[Expr]:
        products, operands = fused_kernel.split(fused, values)
        out = math.prod(products[1:], start=_activated(str(fused.activation), products[0]))
        return [sum(operands, out), *products][: len(names)]

    @T.prim_func
    def main() -> None:
        tensors = fused_kernel.declare(fused, workload)
        partials = [T.arg("partials", T.Tensor(tiling.partials_shape, "float32"))] if tiling.is_split else [ABSENT]
        formula = partial(fused_kernel.results, fused, workload, declare_scalars(fused.formula), True)
        epilogue = Epilogue(
            outputs=[as_output(tensors[name], tiling.product.rows, tiling.product.columns) for name in names],
            inputs=fused_kernel.inputs_of(fused, workload, tensors),
            function=quickly if fused.activation else formula,
            source="" if fused.activation else SOURCE,
        )
        loop.multiply(
            tiling, tensors[fused.input], [tensors[each.weight] for each in fused.factors], epilogue, partials[0]
        )

    return main


def _activated(activation: str, x: Expr) -> Expr:
    """An epilogue has time for about a dozen instructions on each element."""
    if activation == "identity":
        return x
    if activation == "relu":
        return T.Select(x < 0, T.float32(0), x)  # a NaN passes
    *lower, highest = (each * -math.log2(math.e) for each in LOGITS[activation])
    series = reduce(lambda rest, coefficient: rest * (x * x) + coefficient, reversed(lower), T.float32(highest))
    return T.call_pure_extern("float32", "__fdividef", x, 1 + T.call_pure_extern("float32", "exp2f", x * series))
