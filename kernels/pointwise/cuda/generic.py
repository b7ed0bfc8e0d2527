"""`tiles` for any shape: the sizes and strides are 64-bit parameters, and the knobs are fixed.

One build serves every workload whose operands are read in the same way. It divides by run-time numbers to find an
element of a strided or broadcast operand, where `tiles` divides by constants.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import widened_if
from ...pieces.types import PrimFunc
from ..any_shape import OperandForms
from ..arithmetic import evaluate, held
from ..formula.c_math import SOURCE
from ..formula.steps import Formula
from ..problem import Problem
from ..signature import declare_scalars, declare_tensors_of_any_size, declare_walk
from .operands import operands_of, results_of

THREADS = 128
STEPS = 2  # vectors that a thread takes from a tile


def generic(formula: Formula, workload: Workload, width: int, flat: bool, operands: OperandForms) -> PrimFunc:
    problem, forms = Problem.of(formula, workload), operands
    block = STEPS * THREADS * width

    @T.prim_func
    def main() -> None:
        # The parameters. How many there are depends on the formula: see signature.py.
        inputs = declare_tensors_of_any_size(problem.inputs)
        outputs = declare_tensors_of_any_size(problem.shapeless_outputs)
        scalars = declare_scalars(formula)
        walk = declare_walk(width, flat, forms)

        # Outside a kernel, an assignment makes no variable, and `T.bind` does.
        vectors = T.bind(walk.count // width)
        blocks = T.bind((walk.count + block - 1) // block)

        with T.Kernel(T.cast(blocks, "int32"), threads=THREADS) as block_index:
            T.import_source(SOURCE)
            thread = T.get_thread_binding()
            operands = operands_of(inputs, problem, walk, STEPS)
            results = results_of(outputs, problem, walk)

            for turn in T.serial(1):  # the grid is never persistent
                first = widened_if(walk.is_large, turn * blocks + block_index) * (STEPS * THREADS) + thread
                for step in T.unroll(STEPS):
                    if first + step * THREADS < vectors:
                        vector = first + step * THREADS
                        for operand in operands:
                            operand.load(step, vector)

                for step in T.unroll(STEPS):
                    if first + step * THREADS < vectors:
                        vector = first + step * THREADS
                        computed = [T.alloc_local((width,), held(dtype)) for dtype in problem.dtypes.values()]
                        for lane in T.unroll(width):
                            elements = [operand.element(step, lane) for operand in operands]
                            values = evaluate(problem, elements, scalars, on_cuda=True)
                            for registers, value in zip(computed, values, strict=True):
                                registers[lane] = value
                        for result, registers in zip(results, computed, strict=True):
                            result.store(vector, registers)

            # The elements after the last whole vector get a thread each.
            if block_index == 0 and thread < walk.count % width:
                index = widened_if(walk.is_large, thread) + vectors * width
                values = evaluate(problem, [operand.at(index) for operand in operands], scalars, on_cuda=True)
                for result, value in zip(results, values, strict=True):
                    result.as_elements[index // width, index % width] = T.cast(value, result.dtype)

    return main
