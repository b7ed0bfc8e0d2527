"""Which arguments the pointwise ops take, and what outputs and cost follow from them."""

import math
from dataclasses import replace

from torch import Tensor

from autotune import ArgumentError, TensorSpec, Workload

from .formula.derivatives import OF_UNARY, reads
from .layout import broadcast_shape
from .problem import FormulaOf, problem_of


def validate_add(workload: Workload) -> None:
    broadcast_shape(workload.present)


def validate_unary_backward(grad_out: TensorSpec, saved: TensorSpec | None, function: str) -> None:
    if function not in OF_UNARY:
        raise ArgumentError(f"function must be one of {', '.join(sorted(OF_UNARY))}, not {function!r}")
    if reads(function) and (saved is None or saved.shape != grad_out.shape):
        raise ArgumentError(f"the gradient of {function} needs `saved`, with the shape of grad_out")


def validate_sum(input: TensorSpec, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(shape), reversed(input.shape), strict=False)
    if len(shape) > input.ndim or any(own not in (1, full) for own, full in pairs):
        raise ArgumentError(f"the shape {list(shape)} does not broadcast to input's {list(input.shape)}")


def as_column_sums(workload: Workload, input: TensorSpec, shape: tuple[int, ...]) -> Workload | None:
    """A bias's gradient is the same work however many dimensions the rows have."""
    if input.strides or input.ndim < 2 or shape != input.shape[-1:]:
        return None
    rows = TensorSpec((math.prod(input.shape[:-1]), *shape), input.dtype, None, input.align)
    return replace(workload, tensors={"input": rows})


def is_inexact(value: Tensor | complex) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex)


def output(formula_of: FormulaOf, name: str, workload: Workload) -> TensorSpec | None:
    return problem_of(formula_of, workload).outputs.get(name)


def cost(formula_of: FormulaOf, workload: Workload) -> tuple[int, int]:
    """Bytes and operations. A function such as `exp` counts as one operation."""
    problem = problem_of(formula_of, workload)
    return problem.nbytes, problem.count * problem.formula.operations
