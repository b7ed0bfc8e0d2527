"""Any formula, with a tile of `block` elements of the results for each thread block.

Most formulas wait for memory and not for arithmetic. So a thread moves up to 16 bytes with each instruction, and it
asks for all of its vectors before it computes any, which keeps several loads in flight. A `persistent` grid fills the
card once, and each of its blocks loops over many tiles.
"""

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.buffers import at_most, widened_if
from ...pieces.sizes import ceil_div
from ...pieces.types import PrimFunc
from ...pieces.varying import may_be_any
from ..arithmetic import evaluate, held
from ..formula.c_math import SOURCE
from ..formula.steps import Formula
from ..problem import Problem
from ..signature import declare_scalars, declare_tensors
from .configs import resident_blocks
from .operands import operands_of, results_of


def tiles(
    formula: Formula, workload: Workload, device: Device, block: int, threads: int, vector_bytes: int, persistent: bool
) -> PrimFunc:
    problem = Problem.of(formula, workload)
    width = problem.width(vector_bytes)  # elements in a vector
    walk = problem.walk(width)
    vectors, rest = walk.count // width, problem.rest(width)
    steps = block // (threads * width)  # vectors that a thread takes from a tile
    tile_count = ceil_div(walk.count, block)
    blocks = at_most(tile_count, resident_blocks(device, threads)) if persistent else tile_count
    turns = ceil_div(tile_count, blocks) if persistent else 1

    @T.prim_func
    def main() -> None:
        # The parameters. How many there are depends on the formula: see signature.py.
        inputs = declare_tensors(problem.parameters[0])
        outputs = declare_tensors(problem.parameters[1])
        scalars = declare_scalars(formula)

        with T.Kernel(blocks, threads=threads) as block_index:
            T.import_source(SOURCE)
            thread = T.get_thread_binding()
            operands = operands_of(inputs, problem, walk, steps)  # each has registers for `steps` vectors
            results = results_of(outputs, problem, walk)

            for turn in T.serial(turns):
                # Neighbouring threads take neighbouring vectors, so that a warp's accesses coalesce.
                first = widened_if(walk.is_large, turn * blocks + block_index) * (steps * threads) + thread
                for step in T.unroll(steps):
                    if first + step * threads < vectors:
                        vector = first + step * threads
                        for operand in operands:
                            operand.load(step, vector)

                for step in T.unroll(steps):
                    if first + step * threads < vectors:
                        vector = first + step * threads
                        computed = [T.alloc_local((width,), held(dtype)) for dtype in problem.dtypes.values()]
                        for lane in T.unroll(width):
                            elements = [operand.element(step, lane) for operand in operands]
                            values = evaluate(problem, elements, scalars, on_cuda=True)
                            for registers, value in zip(computed, values, strict=True):
                                registers[lane] = value
                        for result, registers in zip(results, computed, strict=True):
                            result.store(vector, registers)

            # The elements after the last whole vector get a thread each.
            if may_be_any(rest) and (block_index == 0 and thread < rest):
                index = widened_if(walk.is_large, thread) + vectors * width
                values = evaluate(problem, [operand.at(index) for operand in operands], scalars, on_cuda=True)
                for result, value in zip(results, values, strict=True):
                    result.as_elements[index // width, index % width] = T.cast(value, result.dtype)

    return main
