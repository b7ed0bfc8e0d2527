"""A rotary embedding on CUDA. A thread takes two vectors of a row, which between them hold whole pairs.

Neighbouring rows are usually the heads of one token, so they find their `cos` and `sin` in the L1 cache.
"""

import tilelang.language as T

from autotune import TensorSpec, Workload

from ...pieces.buffers import widened_if
from ...pieces.signatures import tensor
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ...pieces.vectors import Vectors
from ..problem import Problem


def pairs(workload: Workload, threads: int, vector_bytes: int) -> PrimFunc:
    problem = Problem.of(workload)
    specs, width = problem.declared, problem.width(vector_bytes)
    places = problem.half // width  # threads in a row
    count = problem.rows * places
    # A thread's elements are numbered through both of its vectors.
    partners = [(2 * each, 2 * each + 1) if problem.interleaved else (each, each + width) for each in range(width)]

    def column(place: Index, side: int) -> Index:
        return 2 * place + side if problem.interleaved else place + side * places

    def vectors_of(buffer: Buffer, spec: TensorSpec) -> Vectors:
        return Vectors(buffer, TensorSpec((spec.extent,), spec.dtype), width)

    def results(operands: list[Vectors], loaded: list[Buffer]) -> list[Expr]:
        found: dict[int, Expr] = {}
        for pair in partners:
            x, cos, sin = (
                [operand.element(registers, *divmod(each, width)) for each in pair]
                for operand, registers in zip(operands, loaded, strict=True)
            )
            sin = [-sin[1], -sin[0]] if problem.is_backward else sin  # the transposed rotation
            found |= {pair[0]: x[0] * cos[0] - x[1] * sin[0], pair[1]: x[1] * cos[1] + x[0] * sin[1]}
        return [found[each] for each in sorted(found)]

    @T.prim_func
    def main(
        input: tensor(specs["input"]), cos: tensor(specs["cos"]), sin: tensor(specs["sin"]), out: tensor(problem.out)
    ) -> None:
        with T.Kernel(ceil_div(count, threads), threads=threads) as block:
            index = widened_if(problem.is_large, block) * threads + T.get_thread_binding()
            if index < count:
                row, place = index // places, index % places
                operands = [
                    vectors_of(each, spec) for each, spec in zip((input, cos, sin), specs.values(), strict=True)
                ]
                loaded = [operand.registers(2) for operand in operands]
                for name, operand, registers in zip(specs, operands, loaded, strict=True):
                    for side in (0, 1):
                        operand.load(registers, side, problem.start(name, row, width) + column(place, side))

                values = results(operands, loaded)
                for side in (0, 1):
                    computed = T.alloc_local((width,), "float32")
                    for lane, value in enumerate(values[side * width : (side + 1) * width]):
                        computed[lane] = value
                    vectors_of(out, problem.out).store(row * (2 * places) + column(place, side), computed)

    return main
