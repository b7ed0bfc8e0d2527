"""A dot product for each element, straight from the operands.

It wins for a few rows or columns, which cannot repay the copies that `blocked` makes. Both operands must lie along the
depth.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import zeros
from ...pieces.halves import widen
from ...pieces.signatures import ABSENT
from ...pieces.types import Buffer, Index, PrimFunc
from ..operands import Epilogue, runs_of
from ..problem import Problem, Specs
from .configs import dots_go_by_rows
from .results import finish, stored, with_options


def dots(workload: Workload, lanes: int, parallel: bool) -> PrimFunc:
    problem, specs = Problem.of(workload), Specs.of(workload)
    by_rows = dots_go_by_rows(problem)
    few, many = (problem.columns, problem.rows) if by_rows else (problem.rows, problem.columns)
    parts, rest = divmod(problem.depth, lanes)
    halves = [lanes >> level for level in range(1, lanes.bit_length())]

    @T.prim_func
    def main(
        addend: stored(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: stored(specs.left),  # (m, k)
        right: stored(specs.right),  # (k, n)
        bias: stored(specs.bias),  # of linear: (n,)
        out: stored(specs.out),  # (m, n)
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        epilogue = Epilogue(problem, out, addend, bias, beta, alpha)
        # The outer loops run over the larger operand, so that it is read once.
        with T.Kernel(many if parallel else 1) as outer:
            held = zeros(1, "float32")
            for inner, other in T.grid(1 if parallel else many, few):
                row, column = (outer + inner, other) if by_rows else (other, outer + inner)
                sums = zeros(lanes, "float32")  # g++ may not reorder one sum, but makes vectors of separate ones
                for part in T.serial(parts):
                    _add_products(problem, left, right, sums, row, column, part * lanes, lanes)
                _add_products(problem, left, right, sums, row, column, parts * lanes, rest)
                for half in halves:
                    for lane in T.serial(half):
                        sums[lane] += sums[half + lane]
                finish(epilogue, held, row, column, sums[0])

    return with_options(main, problem, parallel)


@T.macro
def _add_products(
    problem: Problem, left: Buffer, right: Buffer, sums: Buffer, row: Index, column: Index, start: Index, lanes: int
) -> None:
    rows, columns, dtype = runs_of(problem.left, left), runs_of(problem.right, right), problem.dtype
    for lane in T.serial(lanes):
        sums[lane] += widen(rows[row, start + lane], dtype) * widen(columns[column, start + lane], dtype)
