"""A rotary embedding on a CPU: a task for each row, whose loop over the pairs the C++ compiler vectorises."""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import alias, opaque, own_buffers_if, widened_if
from ...pieces.halves import as_stored, narrow, widen
from ...pieces.signatures import tensor
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ...pointwise.cpu.options import on_one_thread
from ..problem import Problem


def rows(workload: Workload, parallel: bool) -> PrimFunc:
    problem = Problem.of(workload)
    specs = {name: as_stored(spec) for name, spec in {**problem.declared, "out": problem.out}.items()}
    half = problem.half

    def column(side: Index, pair: Index) -> Index:
        return 2 * pair + side if problem.interleaved else side * half + pair

    def read(buffer: Buffer, name: str, row: Index, side: Index, pair: Index) -> Expr:
        stored = alias(buffer, (specs[name].extent,), specs[name].dtype)[problem.start(name, row) + column(side, pair)]
        return opaque(widen(opaque(stored), problem.inputs[name].dtype))

    @T.prim_func
    def main(
        input: tensor(specs["input"]), cos: tensor(specs["cos"]), sin: tensor(specs["sin"]), out: tensor(specs["out"])
    ) -> None:
        result = alias(out, (problem.rows, 2 * half), specs["out"].dtype)
        with T.Kernel(problem.rows if parallel else 1) as outer:
            own_buffers_if(workload.varies)
            for inner in T.serial(1 if parallel else problem.rows):
                row = widened_if(problem.is_large, outer + inner)
                # One store in all, or TileLang could not prove the rows independent.
                for side, pair in T.grid(2, half):
                    # The backward pass is the transposed rotation, which has the partner's sine, and the other sign.
                    sine = read(sin, "sin", row, 1 - side if problem.is_backward else side, pair)
                    sign = T.cast(1 - 2 * side if problem.is_backward else 2 * side - 1, "float32")
                    own = read(input, "input", row, side, pair) * read(cos, "cos", row, side, pair)
                    value = opaque(own + sign * read(input, "input", row, 1 - side, pair) * sine)
                    result[row, column(side, pair)] = narrow(value, problem.out.dtype)

    return on_one_thread(main) if problem.is_large else main
