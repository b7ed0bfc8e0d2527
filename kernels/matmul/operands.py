"""A product's tensors as a kernel sees them, on either device."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import Buffers, alias, program
from .problem import Matrix, Problem, Vector, output_of


def product_program(
    workload: Any, scratch: Mapping[str, TensorSpec], body: Callable[[Buffers], None], declare: Any = None
) -> Any:
    """`declare` gives the spec that the kernel has for each tensor's."""
    specs = {**workload.present, "out": output_of(workload), **scratch}
    tensors = {name: spec if spec.ndim else replace(spec, shape=(1,)) for name, spec in specs.items()}
    if declare:
        tensors = {name: declare(spec) for name, spec in tensors.items()}
    return program(tensors, ("beta", "alpha") if workload.op == "addmm" else (), body)


def runs_of(matrix: Matrix, buffers: Buffers) -> Any:
    buffer = buffers[matrix.name]
    return T.StridedTensor((matrix.height, matrix.width), (matrix.pitch, 1), buffer.dtype, data=buffer.data)


def oriented(matrix: Matrix, down: Any, across: Any) -> tuple[Any, Any]:
    """A position or a size, in the order of the matrix's memory."""
    return (across, down) if matrix.transposed else (down, across)


class Epilogue:
    """Turns a sum of products into an element of the result."""

    def __init__(self, problem: Problem, buffers: Buffers) -> None:
        self.problem, self.buffers = problem, buffers
        self.out = alias(buffers["out"], (problem.rows, problem.columns), buffers["out"].dtype)

    def addend(self, row: Any, column: Any) -> Any:
        problem, addend = self.problem, self.problem.addend
        if isinstance(addend, Vector):
            buffer = self.buffers[addend.name]
            span = (problem.rows - 1) * addend.down + (problem.columns - 1) * addend.across + 1
            return T.Tensor((span,), buffer.dtype, buffer.data)[row * addend.down + column * addend.across]
        return addend and runs_of(addend, self.buffers)[oriented(addend, row, column)]

    def result(self, total: Any, addend: Any) -> Any:
        if addend is None:
            return total
        addend = T.cast(addend, "float32")
        if "beta" not in self.buffers:
            return total + addend
        # As in BLAS, a beta of zero hides NaN in the addend.
        beta = [self.buffers["beta"]]
        return self.buffers["alpha"] * total + beta[0] * T.Select(beta[0] == 0, T.float32(0), addend)
