"""The main CPU strategy: each task packs its operands as float32, and multiplies them in patches of vectors."""

import itertools
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.language.meta import inline

from autotune import TensorSpec

from ..pieces.halves import widen
from ..pieces.program import Buffers, zeros
from ..sizes import ceil_div
from .cpu_geometry import Blocking
from .cpu_results import Results, cpu_program
from .operands import runs_of

_LINE = 16  # a transposing copy uses up a cache line of each run before it moves on

# TileLang's vectors are arrays on a CPU, and g++ would not keep them in registers.
_MULTIPLY_ADD = """
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(N) \\
  extern "C" inline __attribute__((always_inline)) \\
  float##N multiply_add##N(float factor, float##N lanes, float##N sums) { \\
    typedef float Native __attribute__((vector_size(4 * N), aligned(4), may_alias)); \\
    *(Native*)&sums += factor * *(Native*)&lanes; \\
    return sums; \\
  }
MULTIPLY_ADD(8)
MULTIPLY_ADD(16)
#endif
"""


def multiply_add(factor: Any, lanes: Any, sums: Any) -> Any:
    return T.call_pure_extern(sums.dtype, f"multiply_add{sums.dtype.lanes}", factor, lanes, sums)


class Task:
    """What lies outside the matrices stays zero in its buffers."""

    def __init__(self, blocking: Blocking, buffers: Buffers, row: Any, column: Any) -> None:
        self.blocking, self.problem, self.buffers, self.row, self.column = (
            blocking,
            blocking.problem,
            buffers,
            row,
            column,
        )
        self.rows = T.min(blocking.rows, self.problem.rows - row)
        self.columns = T.min(blocking.columns, self.problem.columns - column)
        self.left = zeros(blocking.rows * blocking.depth, "float32")
        self.right = zeros(blocking.columns * blocking.depth, "float32")
        self.totals = zeros(blocking.rows * blocking.columns, "float32")
        # g++ keeps an array in a register only if it is one vector long.
        places = itertools.product(range(blocking.patch_rows), range(0, blocking.patch_columns, blocking.vector))
        self.patch = {place: T.alloc_local((1,), f"float32x{blocking.vector}") for place in places}
        self.results = Results(blocking.problem, buffers)

    def _left_place(self, row: Any, step: Any) -> Any:
        blocking = self.blocking
        return step * blocking.rows + row if self.problem.left.transposed else row * blocking.depth + step

    def _right_place(self, panel: Any, step: Any, lane: Any) -> Any:
        return (panel * self.blocking.depth + step) * self.blocking.patch_columns + lane

    @inline
    def _pack(self, start: Any, steps: Any) -> None:
        problem, width = self.problem, self.blocking.patch_columns
        left, right = runs_of(problem.left, self.buffers), runs_of(problem.right, self.buffers)
        if problem.left.transposed:
            for step in T.serial(steps):
                for row in T.serial(self.rows):
                    self.left[self._left_place(row, step)] = widen(left[start + step, self.row + row], problem.dtype)
        else:
            for row in T.serial(self.rows):
                for step in T.serial(steps):
                    self.left[self._left_place(row, step)] = widen(left[self.row + row, start + step], problem.dtype)
        for panel in T.serial(ceil_div(self.columns, width)):
            first = self.column + panel * width
            lanes = T.min(width, problem.columns - first)
            if problem.right.transposed:
                for line in T.serial(ceil_div(steps, _LINE)):
                    for lane in T.serial(lanes):
                        for step in T.serial(line * _LINE, T.min((line + 1) * _LINE, steps)):
                            self._pack_right(panel, step, lane, right[first + lane, start + step])
            else:
                for step in T.serial(steps):
                    for lane in T.serial(lanes):
                        self._pack_right(panel, step, lane, right[start + step, first + lane])

    @inline
    def _pack_right(self, panel: Any, step: Any, lane: Any, element: Any) -> None:
        self.right[self._right_place(panel, step, lane)] = widen(element, self.problem.dtype)

    @inline
    def _multiply(self, panel: Any, first: Any, steps: Any) -> None:
        blocking, vector = self.blocking, self.blocking.vector
        corner = first * blocking.columns + panel * blocking.patch_columns
        for sums in tuple(self.patch.values()):
            sums[0] = T.Broadcast(T.float32(0), vector)
        for step in T.serial(steps):
            for (line, start), sums in tuple(self.patch.items()):
                factor = self.left[self._left_place(first + line, step)]
                lanes = self.right[T.Ramp(self._right_place(panel, step, start), 1, vector)]
                sums[0] = multiply_add(factor, lanes, sums[0])
        for (line, start), sums in tuple(self.patch.items()):
            place = [T.Ramp(corner + line * blocking.columns + start, 1, vector)]
            self.totals[place[0]] = multiply_add(T.float32(1), sums[0], self.totals[place[0]])

    @inline
    def run(self) -> None:
        blocking, problem = self.blocking, self.problem
        for part in T.serial(ceil_div(problem.depth, blocking.depth)):
            steps = T.min(blocking.depth, problem.depth - part * blocking.depth)
            self._pack(part * blocking.depth, steps)
            for panel in T.serial(ceil_div(self.columns, blocking.patch_columns)):
                for group in T.serial(ceil_div(self.rows, blocking.patch_rows)):
                    self._multiply(panel, group * blocking.patch_rows, steps)
        for row in T.serial(blocking.rows):
            if self.row + row < problem.rows:
                for column in T.serial(min(blocking.columns, problem.columns) if blocking.parallel else self.columns):
                    total = self.totals[row * blocking.columns + column]
                    if blocking.is_staged:
                        self.buffers["partials"][self.row + row, self.column + column] = total
                    else:
                        self.results.finish(self.row + row, self.column + column, total)


@T.macro
def _launch(blocking: Blocking, buffers: Buffers) -> None:
    problem, (down, across) = blocking.problem, blocking.tiles
    with T.Kernel(down * across if blocking.parallel else 1) as outer:
        T.import_source(_MULTIPLY_ADD)
        for inner in T.serial(1 if blocking.parallel else down * across):
            tile = outer + inner
            Task(blocking, buffers, tile // across * blocking.rows, tile % across * blocking.columns).run()
    if blocking.is_staged:
        with T.Kernel(problem.rows) as row:
            results = Results(problem, buffers)
            for column in T.serial(problem.columns):
                results.finish(row, column, buffers["partials"][row, column])


def blocked(workload: Any, rows: int, columns: int, depth: int, lanes: int, parallel: bool) -> Any:
    blocking = Blocking.of(workload, rows, columns, depth, lanes, parallel)
    padded = TensorSpec((blocking.problem.rows, blocking.tiles[1] * blocking.columns), "float32")
    return cpu_program(workload, {"partials": padded} if blocking.is_staged else {}, partial(_launch, blocking))
