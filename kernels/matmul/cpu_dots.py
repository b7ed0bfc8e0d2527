"""The CPU strategy for thin products whose operands both lie along the depth: a dot product for each element."""

from functools import partial
from typing import Any

import tilelang.language as T

from ..pieces.halves import widen
from ..pieces.program import Buffers, zeros
from .cpu_results import Results, cpu_program
from .operands import runs_of
from .problem import Problem


@T.macro
def _add(problem: Problem, buffers: Buffers, sums: Any, row: Any, column: Any, start: Any, lanes: int) -> None:
    left, right = runs_of(problem.left, buffers), runs_of(problem.right, buffers)
    for lane in T.serial(lanes):
        sums[lane] += widen(left[row, start + lane], problem.dtype) * widen(right[column, start + lane], problem.dtype)


@T.macro
def _launch(problem: Problem, lanes: int, parallel: bool, buffers: Buffers) -> None:
    """The larger operand is read once."""
    few, many = sorted((problem.rows, problem.columns))
    parts, rest = divmod(problem.depth, lanes)
    with T.Kernel(many if parallel else 1) as outer:
        results = Results(problem, buffers)
        for inner, other in T.grid(1 if parallel else many, few):
            row, column = (outer + inner, other) if problem.rows == many else (other, outer + inner)
            sums = zeros(lanes, "float32")
            for part in T.serial(parts):
                _add(problem, buffers, sums, row, column, part * lanes, lanes)
            _add(problem, buffers, sums, row, column, parts * lanes, rest)
            for half in tuple(lanes >> level for level in range(1, lanes.bit_length())):
                for lane in T.serial(half):
                    sums[lane] += sums[half + lane]
            results.finish(row, column, sums[0])


def dots(workload: Any, lanes: int, parallel: bool) -> Any:
    return cpu_program(workload, {}, partial(_launch, Problem.of(workload), lanes, parallel))
