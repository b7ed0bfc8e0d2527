"""The main CPU strategy, which is that of a BLAS library: tiles that stay in cache, and patches that stay in registers.

A task takes one tile of the result. For each part of the depth it *packs* both operands: copies them as float32, in the
order in which the patches read them. What lies outside the matrices stays zero, so a patch needs no tests.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import own_buffers_if, zeros
from ...pieces.halves import widen
from ...pieces.signatures import ABSENT
from ...pieces.sizes import ceil_div
from ...pieces.types import Buffer, Expr, Index, PrimFunc
from ..operands import Epilogue, runs_of
from ..problem import Specs
from .configs import Blocking
from .results import finish, stored, with_options

Patch = dict[tuple[int, int], Buffer]  # a vector of sums, by row and lane

_LINE = 16  # a transposing copy uses up a cache line of each run before it moves on

# TileLang's vectors are arrays on a CPU, and g++ would not keep them in registers.
MULTIPLY_ADD = """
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


def blocked(workload: Workload, rows: int, columns: int, depth: int, lanes: int, parallel: bool) -> PrimFunc:
    blocking, specs = Blocking.of(workload, rows, columns, depth, lanes, parallel), Specs.of(workload)
    problem, rows, columns, depth = blocking.problem, blocking.rows, blocking.columns, blocking.depth
    tiles = blocking.tiles[0] * blocking.tiles[1]

    @T.prim_func
    def main(
        addend: stored(specs.addend),  # of addmm: (m, n), or broadcast to it
        left: stored(specs.left),  # (m, k)
        right: stored(specs.right),  # (k, n)
        bias: stored(specs.bias),  # of linear: (n,)
        out: stored(specs.out),  # (m, n)
        partials: T.Tensor(blocking.partials_shape, "float32") if blocking.is_staged else ABSENT,
        beta: T.float32 if specs.addend else ABSENT,
        alpha: T.float32 if specs.addend else ABSENT,
    ) -> None:
        epilogue = Epilogue(problem, out, addend, bias, beta, alpha)
        with T.Kernel(tiles if parallel else 1) as outer:
            T.import_source(MULTIPLY_ADD)
            own_buffers_if(workload.varies)
            for inner in T.serial(1 if parallel else tiles):
                index = outer + inner
                tile = Tile.at(blocking, index)
                packed = zeros(rows * depth, "float32"), zeros(columns * depth, "float32")
                totals = zeros(rows * columns, "float32")
                patch = new_patch(blocking)
                held = zeros(1, "float32")

                for part in T.serial(ceil_div(problem.depth, depth)):
                    multiply_part(blocking, left, [right], packed, patch, [totals], tile, part)

                for row in T.serial(rows):
                    if tile.row + row < problem.rows:
                        for column in T.serial(min(columns, problem.columns) if parallel else tile.columns):
                            total = totals[row * columns + column]
                            if blocking.is_staged:
                                partials[tile.row + row, tile.column + column] = total
                            else:
                                finish(epilogue, held, tile.row + row, tile.column + column, total)

        if blocking.is_staged:
            with T.Kernel(problem.rows) as out_row:
                own_buffers_if(workload.varies)
                held = zeros(1, "float32")
                for column in T.serial(problem.columns):
                    finish(epilogue, held, out_row, column, partials[out_row, column])

    return with_options(main, problem, parallel)


class Tile(NamedTuple):
    """A tile's first row and column, and how many of each it has inside the result."""

    row: Expr
    column: Expr
    rows: Expr
    columns: Expr

    @classmethod
    def at(cls, blocking: Blocking, index: Expr) -> "Tile":
        problem, across = blocking.problem, blocking.tiles[1]
        row, column = index // across * blocking.rows, index % across * blocking.columns
        rows, columns = T.min(blocking.rows, problem.rows - row), T.min(blocking.columns, problem.columns - column)
        return cls(row, column, rows, columns)


def new_patch(blocking: Blocking) -> Patch:
    """g++ keeps an array in a register only if it is one vector long."""
    places = product(range(blocking.patch_rows), range(0, blocking.patch_columns, blocking.vector))
    return {place: T.alloc_local((1,), f"float32x{blocking.vector}") for place in places}


@T.macro
def multiply_part(
    blocking: Blocking,
    left: Buffer,
    rights: Sequence[Buffer],
    packed: tuple[Buffer, Buffer],
    patch: Patch,
    totals: Sequence[Buffer],
    tile: Tile,
    part: Index,
) -> None:
    """Adds one part of the depth to the totals of each right operand, which is packed in panels of a patch's width."""
    steps = T.min(blocking.depth, blocking.problem.depth - part * blocking.depth)
    start = part * blocking.depth
    _pack_left(blocking, left, packed[0], tile, start, steps)
    for factor in tuple(range(len(rights))):
        _pack_right(blocking, rights[factor], packed[1], tile, start, steps)
        # A panel stays in cache while every group of rows passes it.
        for panel in T.serial(ceil_div(tile.columns, blocking.patch_columns)):
            for group in T.serial(ceil_div(tile.rows, blocking.patch_rows)):
                first = group * blocking.patch_rows
                _multiply_patch(blocking, *packed, patch, totals[factor], panel, first, steps)


def _left_place(blocking: Blocking, row: Index, step: Index) -> Index:
    """The left operand keeps its order, since a patch reads it one element at a time."""
    return step * blocking.rows + row if blocking.problem.left.transposed else row * blocking.depth + step


def _right_place(blocking: Blocking, panel: Index, step: Index, lane: Index) -> Index:
    return (panel * blocking.depth + step) * blocking.patch_columns + lane


@T.macro
def _pack_left(blocking: Blocking, left: Buffer, packed: Buffer, tile: Tile, start: Index, steps: Index) -> None:
    problem = blocking.problem
    runs = runs_of(problem.left, left)
    if problem.left.transposed:
        for step in T.serial(steps):
            for row in T.serial(tile.rows):
                packed[_left_place(blocking, row, step)] = widen(runs[start + step, tile.row + row], problem.dtype)
    else:
        for row in T.serial(tile.rows):
            for step in T.serial(steps):
                packed[_left_place(blocking, row, step)] = widen(runs[tile.row + row, start + step], problem.dtype)


@T.macro
def _pack_right(blocking: Blocking, right: Buffer, packed: Buffer, tile: Tile, start: Index, steps: Index) -> None:
    problem, width = blocking.problem, blocking.patch_columns
    runs = runs_of(problem.right, right)
    for panel in T.serial(ceil_div(tile.columns, width)):
        first = tile.column + panel * width
        lanes = T.min(width, problem.columns - first)
        if problem.right.transposed:
            for line in T.serial(ceil_div(steps, _LINE)):
                for lane in T.serial(lanes):
                    for step in T.serial(line * _LINE, T.min((line + 1) * _LINE, steps)):
                        element = runs[first + lane, start + step]
                        packed[_right_place(blocking, panel, step, lane)] = widen(element, problem.dtype)
        else:
            for step in T.serial(steps):
                for lane in T.serial(lanes):
                    element = runs[start + step, first + lane]
                    packed[_right_place(blocking, panel, step, lane)] = widen(element, problem.dtype)


@T.macro
def _multiply_patch(
    blocking: Blocking,
    packed_left: Buffer,
    packed_right: Buffer,
    patch: Patch,
    totals: Buffer,
    panel: Index,
    first: Index,
    steps: Index,
) -> None:
    """Adds the products of one panel and the rows from `first` on to `totals`."""
    vector = blocking.vector
    corner = first * blocking.columns + panel * blocking.patch_columns
    for sums in patch.values():
        sums[0] = T.Broadcast(T.float32(0), vector)
    for step in T.serial(steps):
        for (row, lane), sums in patch.items():
            factor = packed_left[_left_place(blocking, first + row, step)]
            lanes = packed_right[T.Ramp(_right_place(blocking, panel, step, lane), 1, vector)]
            sums[0] = _multiply_add(factor, lanes, sums[0])
    for (row, lane), sums in patch.items():
        place = (T.Ramp(corner + row * blocking.columns + lane, 1, vector),)  # a tuple makes no variable of it
        totals[place] = _multiply_add(T.float32(1), sums[0], totals[place])


def _multiply_add(factor: Expr, lanes: Expr, sums: Expr) -> Expr:
    return T.call_pure_extern(sums.dtype, f"multiply_add{sums.dtype.lanes}", factor, lanes, sums)
