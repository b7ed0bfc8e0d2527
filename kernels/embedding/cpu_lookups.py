"""The CPU kernels that take one lookup at a time."""

from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..pieces.program import zeros
from .cpu_rows import FLAG, Rows, check_indices, cpu_program, each, shared_out
from .lookups import Lookups, wide
from .quantizer import Quantizer

_LANES = 16  # separate sums let the compiler vectorise without reordering additions


def gather(workload: Any, ahead: int, grain: int) -> Any:
    lookups = Lookups(workload)

    @T.macro
    def copy(rows: Rows, position: Any) -> None:
        levels = Quantizer(lookups)
        row = T.alloc_var("int32", init=rows.row(position))
        rows.prepare(levels, row)
        for column in T.serial(lookups.problem.dim):
            rows.store("out", (position, column), levels.apply(rows.weight(row, column)))

    def body() -> None:
        rows = Rows(lookups, ahead)
        check_indices(lookups, lookups.count)
        shared_out(lookups.count, lookups.elements, grain, lambda position: copy(rows, position))

    return cpu_program(lookups, body, out=lookups.floats(lookups.count), bad_index=FLAG)


def spread(workload: Any, grain: int) -> Any:
    lookups = Lookups(workload)

    @T.macro
    def share(position: Any) -> None:
        rows = Rows(lookups)
        bag = T.alloc_var("int32", init=lookups.bag(position))
        factor = T.alloc_var("float32", init=lookups.factor(position, rows.as_float))
        used = T.alloc_var("int32", init=T.cast(lookups.contributes(position), "int32"))
        for column in T.serial(lookups.problem.dim):
            value = T.alloc_var("float32", init=rows.gradient(bag, column) * factor)
            rows.store("values", (position, column), T.Select(used != 0, value, T.float32(0)))

    return cpu_program(
        lookups, lambda: shared_out(lookups.count, lookups.elements, grain, share), values=lookups.floats(lookups.count)
    )


def dot(workload: Any, ahead: int, grain: int) -> Any:
    lookups = Lookups(workload)
    whole, rest = divmod(lookups.problem.dim, _LANES)

    @T.macro
    def multiply(rows: Rows, position: Any) -> None:
        levels = Quantizer(lookups)
        sums = zeros(_LANES, "float32")
        row = T.alloc_var("int32", init=rows.row(position))
        bag = T.alloc_var("int32", init=lookups.bag(position))
        rows.prepare(levels, row)
        for part, lane in T.grid(whole, _LANES):
            column = part * _LANES + lane
            sums[lane] += rows.gradient(bag, column) * levels.apply(rows.weight(row, column))
        for lane in T.serial(rest):
            column = whole * _LANES + lane
            sums[lane] += rows.gradient(bag, column) * levels.apply(rows.weight(row, column))
        total = T.alloc_var("float32", init=0)
        for lane in T.serial(_LANES):
            total += sums[lane]
        rows.store("grad_per_sample_weights", (position,), T.Select(lookups.contributes(position), total, T.float32(0)))

    def body() -> None:
        rows = Rows(lookups, ahead)
        shared_out(lookups.count, lookups.elements, grain, lambda position: multiply(rows, position))

    return cpu_program(lookups, body, grad_per_sample_weights=TensorSpec((lookups.count,), lookups.problem.dtype))


def clip(workload: Any, ahead: int) -> Any:
    """On one thread: lookups of the same row write to the same place."""
    lookups = Lookups(workload)

    @T.macro
    def zero_clamped(rows: Rows, position: Any) -> None:
        levels = Quantizer(lookups)
        row = T.alloc_var("int32", init=rows.row(position))
        rows.prepare(levels, row)
        clamped = T.alloc_var("int32", init=0)
        for column in T.serial(lookups.problem.dim):
            clamped |= T.cast(T.Not(levels.passes(rows.weight(row, column))), "int32")
        if clamped != 0:
            for column in T.serial(lookups.problem.dim):
                if T.Not(levels.passes(rows.weight(row, column))):
                    lookups.buffers["grad"][wide(position if lookups.problem.sparse else row), wide(column)] = 0

    def body() -> None:
        rows = Rows(lookups, ahead)
        each(lookups.count, lambda position: zero_clamped(rows, position))

    return cpu_program(lookups, body)
