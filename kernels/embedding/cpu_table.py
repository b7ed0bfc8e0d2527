"""A table's dense gradient on a CPU. Lookups are sorted by row, summed in float64, and each row is written once."""

from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import zeros
from .cpu_rows import FLAG, Rows, cpu_program, shared_out
from .lookups import Lookups, wide


@T.macro
def _sort(lookups: Lookups) -> None:
    """A stable counting sort. A row's `slots` begin at `starts[row]`, and each holds a lookup's position and bag."""
    buffers, starts = lookups.buffers, lookups.buffers["starts"]
    for each in T.serial(lookups.count):
        if lookups.contributes(each):
            starts[buffers["input"][each]] += 1
        elif T.And(lookups.has_bag(each), T.Not(lookups.is_row(buffers["input"][each]))):
            buffers["bad_index"][0] = 1
    total = T.alloc_var("int32", init=0)
    for row in T.serial(lookups.problem.rows + 1):
        total += starts[row]
        starts[row] = total
    position = T.alloc_var("int32", init=lookups.count)
    for _ in T.serial(lookups.count):
        position -= 1
        if lookups.contributes(position):
            slot = T.alloc_var("int32", init=starts[buffers["input"][position]] - 1)
            starts[buffers["input"][position]] = slot
            buffers["slots"][wide(slot), 0] = position
            buffers["slots"][wide(slot), 1] = lookups.bag(position)


@T.macro
def _sum_row(lookups: Lookups, rows: Rows, row: Any) -> None:
    problem, buffers, slots = lookups.problem, lookups.buffers, lookups.buffers["slots"]
    sums = zeros(problem.dim, "float64")
    first = T.alloc_var("int32", init=buffers["starts"][row])
    length = T.alloc_var("int32", init=buffers["starts"][row + 1] - first)
    previous = T.alloc_var("int32", init=-1)
    for step in T.serial(length):
        later = slots[wide(T.min(first + step + rows.ahead, lookups.count - 1)), 1]  # if unfilled, only a wasted hint
        bag = T.alloc_var("int32", init=rows.prefetching(later, slots[wide(first + step), 1]))
        factor = T.alloc_var("float32", init=lookups.factor(slots[wide(first + step), 0], rows.as_float))
        if problem.by_frequency:
            factor /= T.cast(length, "float32")
        if problem.mode != "max" or bag != previous:  # a row wins once, however often it is in the bag
            for column in T.serial(problem.dim):
                if problem.mode != "max" or buffers["argmax"][wide(bag), wide(column)] == row:
                    sums[column] += T.cast(rows.gradient(bag, column) * factor, "float64")
        previous = bag
    for column in T.serial(problem.dim):
        rows.store("grad_weight", (row, column), T.cast(sums[column], "float32"))


def counted(workload: Any, ahead: int, grain: int) -> Any:
    lookups = Lookups(workload)
    rows = T.dynamic("rows")  # given the number, TileLang overflows int32 as it analyses the stores to a large table

    def body() -> None:
        gradients = Rows(lookups, ahead)
        _sort(lookups)
        elements = lookups.elements + wide(rows) * lookups.problem.dim
        shared_out(rows & (2**31 - 1), elements, grain, lambda row: _sum_row(lookups, gradients, row))

    starts, slots = TensorSpec((lookups.problem.rows + 1,), "int32"), TensorSpec((lookups.count, 2), "int32")
    return cpu_program(lookups, body, grad_weight=lookups.floats(rows), starts=starts, slots=slots, bad_index=FLAG)
