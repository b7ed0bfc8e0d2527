"""What the kernels of a `FusedProduct` share on both devices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import tilelang.language as T

from autotune import TensorSpec, Workload

from ..pieces.buffers import alias
from ..pieces.hopper.results import Input
from ..pieces.signatures import tensor
from ..pieces.types import Buffer, Expr
from ..pointwise.arithmetic import evaluate
from .epilogues import FusedProduct


def declare(
    fused: FusedProduct, workload: Workload, stored: Callable[[TensorSpec], TensorSpec] = lambda spec: spec
) -> dict[str, Buffer]:
    """The parameters, by name. As in pointwise/signature.py, they depend on the formula."""
    names = (fused.input, *(each.weight for each in fused.factors), *fused.added)
    specs = {name: workload[name] for name in names} | fused.outputs(workload)
    # TileLang has no tensors without dimensions.
    return {name: T.arg(name, tensor(stored(replace(spec, shape=spec.shape or (1,))))) for name, spec in specs.items()}


def inputs_of(fused: FusedProduct, workload: Workload, tensors: Mapping[str, Buffer]) -> list[Input]:
    def readable(each: Buffer) -> Buffer:
        return alias(each, each.shape, "uint8") if each.dtype == "bool" else each

    return [Input(readable(tensors[name]), *fused.strides(workload, name)) for name in fused.added]


def split(fused: FusedProduct, values: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """From an element's sums and what is `added`: its products, with their biases, and the formula's operands."""
    given = iter(values[len(fused.factors) :])
    pairs = zip(fused.factors, values, strict=False)
    return [total + next(given) if each.bias else total for each, total in pairs], list(given)


def results(
    fused: FusedProduct, workload: Workload, scalars: Sequence[Expr], on_cuda: bool, *values: Expr
) -> list[Expr]:
    """One element of each output."""
    (products, operands), problem = split(fused, values), fused.pointwise(workload)
    names = (*(each.product for each in fused.factors), *fused.operands)
    elements = dict(zip(names, (*products, *operands), strict=True))
    (out,) = evaluate(problem, [elements[name] for name in problem.inputs], scalars, on_cuda)
    return [out, *products][: len(fused.outputs(workload))]
