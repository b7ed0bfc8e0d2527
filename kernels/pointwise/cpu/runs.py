"""Any formula, as plain loops that the C++ compiler vectorises.

It can do that only where every operand advances evenly, so the results are cut into such runs, one for each task.
With a broadcast row, a run is a row. Where the whole result is one run, it is cut into tasks of `block` elements.
"""

from collections.abc import Sequence

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import own_buffers_if, widened_if
from ...pieces.types import Expr, Index, PrimFunc
from ...pieces.varying import may_be_any
from ..arithmetic import evaluate
from ..formula.c_math import SOURCE
from ..formula.steps import Formula
from ..problem import Problem
from ..signature import declare_scalars, declare_tensors
from .operands import Operand, Result, halves_as_bits, operands_of, results_of
from .options import on_one_thread, with_flags


def runs(formula: Formula, workload: Workload, block: int, vector_bytes: int, parallel: bool) -> PrimFunc:
    problem = Problem.of(formula, workload)
    walk = problem.walk(1)
    length = block if walk.is_flat else walk.run
    tasks, rest = walk.count // length, problem.rest(length)

    def as_index(value: Index) -> Expr:
        return (T.int64 if walk.is_large else T.int32)(value) if isinstance(value, int) else value

    @T.prim_func
    def main() -> None:
        # The parameters. How many there are depends on the formula: see signature.py.
        inputs = declare_tensors(halves_as_bits(problem.parameters[0]))
        outputs = declare_tensors(halves_as_bits(problem.parameters[1]))
        scalars = declare_scalars(formula)

        operands = operands_of(inputs, problem, walk)
        results = results_of(outputs, problem, walk)

        if may_be_any(tasks):
            # TileLang gives the grid to OpenMP. Where threads would cost more than they save, the loop has the tasks.
            with T.Kernel(as_index(tasks if parallel else 1)) as outer:
                T.import_source(SOURCE)
                own_buffers_if(workload.varies)
                for inner in T.serial(as_index(1 if parallel else tasks)):
                    start = widened_if(walk.is_large, outer + inner) * length
                    compute_run(problem, operands, scalars, results, start, as_index(length))

        # A kernel of its own: with a short last task, TileLang could not prove the grid above independent.
        if may_be_any(rest):
            with T.Kernel(1):
                T.import_source(SOURCE)
                own_buffers_if(workload.varies)
                done = widened_if(walk.is_large, as_index(tasks * length))
                compute_run(problem, operands, scalars, results, done, as_index(rest))

    function = with_flags(main, vector_bytes)
    return on_one_thread(function) if walk.is_large else function


@T.macro
def compute_run(
    problem: Problem,
    operands: Sequence[Operand],
    scalars: Sequence[Expr],
    results: Sequence[Result],
    start: Index,
    length: Index,
) -> None:
    """The loop that is vectorised."""
    for position in T.serial(length):
        elements = [operand.element(start, position) for operand in operands]
        values = evaluate(problem, elements, scalars, on_cuda=False)
        rounded = [result.rounded(value) for result, value in zip(results, values, strict=True)]
        for result, value in zip(results, rounded, strict=True):
            result.elements[start + position] = value
