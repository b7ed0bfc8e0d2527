"""`runs` for any shape, on one thread: the sizes and strides are 64-bit parameters, and the knobs are fixed.

One build serves every workload whose operands are read in the same way.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import widened_if
from ...pieces.types import PrimFunc
from ..any_shape import OperandForms
from ..formula.c_math import SOURCE
from ..formula.steps import Formula
from ..problem import Problem
from ..signature import declare_scalars, declare_tensors_of_any_size, declare_walk
from .operands import halves_as_bits, operands_of, results_of
from .options import on_one_thread, with_flags
from .runs import compute_run

BLOCK = 1024


def generic(formula: Formula, workload: Workload, width: int, flat: bool, operands: OperandForms) -> PrimFunc:
    problem, forms = Problem.of(formula, workload), operands

    @T.prim_func
    def main() -> None:
        # The parameters. How many there are depends on the formula: see signature.py.
        inputs = declare_tensors_of_any_size(halves_as_bits(problem.inputs))
        outputs = declare_tensors_of_any_size(halves_as_bits(problem.shapeless_outputs))
        scalars = declare_scalars(formula)
        walk = declare_walk(width, flat, forms)

        operands = operands_of(inputs, problem, walk)
        results = results_of(outputs, problem, walk)
        length = BLOCK if flat else T.bind(walk.run)
        tasks = T.bind(walk.count // length)

        with T.Kernel(T.int64(1)) as outer:
            T.import_source(SOURCE)
            for inner in T.serial(tasks):
                start = widened_if(walk.is_large, outer + inner) * length
                compute_run(problem, operands, scalars, results, start, T.int64(BLOCK) if flat else length)

        if flat:  # the elements after the last whole block
            with T.Kernel(1):
                T.import_source(SOURCE)
                done = widened_if(walk.is_large, tasks * length)
                compute_run(problem, operands, scalars, results, done, walk.count % length)

    return on_one_thread(with_flags(main, vector_bytes=64))
