"""What the CPU strategies share: how they write the result, and how they are built."""

import platform
from collections.abc import Callable, Mapping
from typing import Any

from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import as_stored, narrow, widen
from ..pieces.program import Buffers, zeros
from .operands import Epilogue, product_program
from .problem import Problem


class Results(Epilogue):
    def __init__(self, problem: Problem, buffers: Buffers) -> None:
        super().__init__(problem, buffers)
        self.held = zeros(1, "float32")  # g++ mistreats a load inside a select, and rounding reads its value often

    @inline
    def finish(self, row: Any, column: Any, total: Any) -> None:
        problem = self.problem
        if problem.addend is None:
            self.held[0] = total
        else:
            self.held[0] = widen(self.addend(row, column), problem.dtype)
            self.held[0] = self.result(total, self.held[0])
        self.out[row, column] = narrow(self.held[0], problem.dtype)


def cpu_program(workload: Any, scratch: Mapping[str, TensorSpec], body: Callable[[Buffers], None]) -> Any:
    function = product_program(workload, scratch, body, as_stored)
    width = ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
    return function.with_attr("tilelang_compile_flags", ["-ffp-contract=fast", *width])
