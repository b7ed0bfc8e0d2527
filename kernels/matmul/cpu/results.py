"""What the CPU strategies share: how they declare their tensors, write the result, and are compiled."""

import platform

import tilelang.language as T

from autotune import TensorSpec

from ...pieces.halves import as_stored, narrow, widen
from ...pieces.passes import with_fixed_grid
from ...pieces.signatures import tensor
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..operands import Epilogue
from ..problem import Problem

_COMPILE_FLAGS = ["-ffp-contract=fast", *["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")]


def with_options(function: PrimFunc, problem: Problem, parallel: bool) -> PrimFunc:
    function = with_fixed_grid(function, not (parallel and problem.varies == "rows"))
    return function.with_attr("tilelang_compile_flags", _COMPILE_FLAGS)


def stored(spec: TensorSpec | None) -> Buffer:
    """The type of a parameter whose 16-bit floats come as their bits."""
    return tensor(spec and as_stored(spec))


@T.macro
def finish(epilogue: Epilogue, held: Buffer, row: Index, column: Index, total: Expr) -> None:
    """Goes through the register `held`: g++ mistreats a load inside a select, and rounding reads its value often."""
    problem = epilogue.problem
    if problem.addend is None:
        held[0] = total
    else:
        held[0] = widen(epilogue.addend_at(row, column), problem.dtype)
        held[0] = epilogue.result(total, held[0])
    epilogue.out[row, column] = narrow(held[0], problem.dtype)
