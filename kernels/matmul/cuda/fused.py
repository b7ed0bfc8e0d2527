"""`linear_activation` and `linear_glu`: `ring` with other epilogues."""

import math
from functools import reduce
from typing import Any

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.hopper import loop
from ...pieces.hopper.results import Epilogue, Input, as_output
from ...pieces.hopper.tiling import Tiling
from ...pieces.signatures import ABSENT, tensor
from ...pieces.types import Expr, PrimFunc
from ...pointwise.formula.values import GELU_CUBIC, GELU_LINEAR
from ..problem import first_product, output_of
from .ring_configs import product_of

# The smooth activations are `x * sigmoid(p(x))`. These are the coefficients of x, x**3 and so on in `p`.
LOGITS = {
    "silu": (1.0,),
    "gelu_tanh": (GELU_LINEAR, GELU_CUBIC),
    "gelu": (1.595704049, 7.287864613e-2, -2.286719489e-4, -6.386519096e-5, 2.346696875e-6),  # a fit: right to 4e-6
}


def fused(workload: Workload, device: Device, activation: str, saves: bool, **knobs: Any) -> PrimFunc:
    tiling = Tiling.of(product_of(workload), device, knobs)
    specs, result = workload.tensors, output_of(first_product(workload))
    rows, columns, is_gated = tiling.product.rows, tiling.product.columns, "up_weight" in specs

    def gated(gate: Expr, up: Expr) -> list[Expr]:
        return [_activated(activation, gate) * up, *([gate, up] if saves else [])]

    def plain(total: Expr, *given: Expr) -> list[Expr]:
        product = total + given[0] if specs["bias"] else total
        out = _activated(activation, product)
        return [out + given[-1] if specs["residual"] else out, *([product] if saves else [])]

    @T.prim_func
    def main(
        input: tensor(specs["input"]),  # (m, k)
        weight: tensor(specs["weight"]),  # (n, k)
        up_weight: tensor(specs.get("up_weight")),  # (n, k)
        bias: tensor(specs.get("bias")),  # (n,)
        residual: tensor(specs.get("residual")),  # (m, n), as are all that follow
        out: tensor(result),
        product: tensor(result) if saves and not is_gated else ABSENT,
        gate: tensor(result) if saves and is_gated else ABSENT,
        up: tensor(result) if saves and is_gated else ABSENT,
        partials: T.Tensor(tiling.partials_shape, "float32") if tiling.is_split else ABSENT,
    ) -> None:
        outputs = [as_output(each, rows, columns) for each in (out, product, gate, up) if each is not ABSENT]
        inputs = [Input(each, down, 1) for each, down in ((bias, 0), (residual, columns)) if each is not ABSENT]
        epilogue = Epilogue(outputs, inputs, gated if is_gated else plain)
        loop.multiply(tiling, input, [weight, up_weight] if is_gated else [weight], epilogue, partials)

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
