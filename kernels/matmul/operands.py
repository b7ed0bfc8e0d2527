"""A product's tensors as a kernel sees them, on either device.

Kernels call their operands `left` and `right`, which no op does. A parameter whose name the op lacks takes the next
of its arguments, so one signature serves all three ops: see `Specs`.
"""

import tilelang.language as T

from ..pieces.buffers import alias
from ..pieces.signatures import ABSENT
from ..pieces.types import Buffer, Expr, Index
from .problem import Matrix, Problem, Vector


def runs_of(matrix: Matrix, tensor: Buffer) -> Buffer:
    """The tensor as it lies in memory: with two dimensions, of which the second is contiguous."""
    return T.StridedTensor((matrix.height, matrix.width), (matrix.pitch, 1), tensor.dtype, data=tensor.data)


def oriented(matrix: Matrix, down: Index, across: Index) -> tuple[Index, Index]:
    """A position or a size, in the order of the matrix's memory."""
    return (across, down) if matrix.transposed else (down, across)


class Epilogue:
    """What turns a sum of products into an element of the result. All but `out` may be ABSENT."""

    def __init__(self, problem: Problem, out: Buffer, addend: Buffer, bias: Buffer, beta: Expr, alpha: Expr) -> None:
        self.problem, self.beta, self.alpha = problem, beta, alpha
        self.addend = bias if addend is ABSENT else addend
        self.out = alias(out, (problem.rows, problem.columns), out.dtype)

    def addend_at(self, row: Index, column: Index) -> "Expr | None":
        problem, layout = self.problem, self.problem.addend
        if isinstance(layout, Vector):
            span = (problem.rows - 1) * layout.down + (problem.columns - 1) * layout.across + 1
            return alias(self.addend, (span,), self.addend.dtype)[row * layout.down + column * layout.across]
        return layout and runs_of(layout, self.addend)[oriented(layout, row, column)]

    def result(self, total: Expr, addend: "Expr | None") -> Expr:
        if addend is None:
            return total
        addend = T.cast(addend, "float32")
        if self.beta is ABSENT:
            return total + addend
        # As in BLAS, a beta of zero hides NaN in the addend.
        return self.alpha * total + self.beta * T.Select(self.beta == 0, T.float32(0), addend)
