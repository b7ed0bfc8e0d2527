"""Embedding bags on a CPU: one thread checks the offsets and the indices, and then each task pools a bag."""

from typing import Any

import tilelang.language as T

from ..pieces.program import zeros
from .cpu_rows import FLAG, Rows, check_indices, cpu_program, shared_out
from .lookups import Lookups, wide
from .quantizer import Quantizer


@T.macro
def _assign_bags(lookups: Lookups) -> None:
    bag_of, dtype = lookups.buffers["bag_of"], lookups.problem.index_dtype
    done = T.alloc_var("int32", init=0)
    for bag in T.serial(lookups.bags):
        begin = T.alloc_var("int64", init=lookups.edge(bag))
        end = T.alloc_var("int64", init=lookups.edge(bag + 1))
        if lookups.spans_a_bag(bag, begin, end):
            done = T.cast(end, "int32")
            for position in T.serial(T.cast(begin, "int32"), done):
                bag_of[position] = T.cast(bag, dtype)
        else:
            lookups.buffers["bad_offsets"][0] = 1
    for position in T.serial(done, lookups.count):
        bag_of[position] = T.cast(lookups.bags, dtype)
    check_indices(lookups, done)


@T.macro
def _pool_bag(lookups: Lookups, rows: Rows, bag: Any) -> None:
    problem, buffers = lookups.problem, lookups.buffers
    pooled = zeros(problem.dim, "float32")
    winners = zeros(problem.dim, "int32") if problem.mode == "max" else None
    size = T.alloc_var("int32", init=0)
    begin = T.alloc_var("int32", init=T.cast(lookups.edge(bag), "int32"))
    end = T.alloc_var("int32", init=T.cast(lookups.edge(bag + 1), "int32"))
    for step in T.serial(T.Select(buffers["bad_offsets"][0] == 0, end - begin, 0)):
        levels = Quantizer(lookups)
        row = T.alloc_var("int32", init=rows.row(begin + step))
        rows.prepare(levels, row)
        factor = T.alloc_var("float32", init=lookups.factor(begin + step, rows.as_float) if problem.weighted else 1)
        if problem.padding < 0 or row != problem.padding:
            for column in T.serial(problem.dim):
                value = levels.apply(rows.weight(row, column))
                if winners is None:
                    pooled[column] += value * factor
                elif T.Or(size == 0, value > pooled[column]):
                    winners[column] = row
                    pooled[column] = value
            size += 1
    buffers["sizes"][bag] = T.cast(size, problem.index_dtype)
    divisor = T.cast(T.max(size, 1), "float32")
    for column in T.serial(problem.dim):
        rows.store("out", (bag, column), pooled[column] / divisor if problem.mode == "mean" else pooled[column])
        if winners is not None:
            winner = winners[column] | -T.cast(size == 0, "int32")
            buffers["argmax"][wide(bag), wide(column)] = T.cast(winner, problem.index_dtype)


def pool(workload: Any, ahead: int, grain: int) -> Any:
    lookups = Lookups(workload)

    def body() -> None:
        rows = Rows(lookups, ahead)
        _assign_bags(lookups)
        shared_out(lookups.bags, lookups.elements, grain, lambda bag: _pool_bag(lookups, rows, bag))

    return cpu_program(lookups, body, **lookups.bag_outputs(), bad_offsets=FLAG, bad_index=FLAG)
