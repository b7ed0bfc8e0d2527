"""The CUDA kernels in which a team takes a few lookups, each by itself."""

import operator
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from autotune import TensorSpec

from ..sizes import ceil_div
from .cuda_team import SOURCE, Team, as_float, blocks, require
from .geometry import Layout
from .lookups import Lookups, wide
from .quantizer import Quantizer


def _program(
    lookups: Lookups,
    chunks: int,
    threads: int,
    task: Callable[[Team], None],
    unroll: int = 1,
    whole_rows: bool = False,
    **outputs: TensorSpec,
) -> Any:
    layout, items = Layout.of(lookups.problem, chunks), ceil_div(lookups.count, unroll)
    teams = wide(items) * (1 if whole_rows else layout.tiles)

    @T.macro
    def body() -> None:
        with T.Kernel(blocks(teams, layout.lanes, threads), threads=threads) as block:
            T.import_source(SOURCE)
            team = Team(lookups, layout, block, threads, whole_rows)
            if team.item < items:
                task(team)

    return lookups.program(body, outputs)


def gather(workload: Any, chunks: int, unroll: int, threads: int) -> Any:
    lookups = Lookups(workload)

    @T.macro
    def copy(team: Team) -> None:
        table, out, levels = team.matrix("weight"), team.matrix("out"), Quantizer(lookups)
        registers, values, rows = table.registers(unroll), team.floats(), T.alloc_local((unroll,), "int32")
        bad = T.alloc_var("int32", init=0)
        for slot in T.unroll(unroll):
            position = T.min(team.item * unroll + slot, lookups.count - 1)
            bad |= T.cast(T.Not(lookups.is_row(lookups.buffers["input"][position])), "int32")
            rows[slot] = lookups.row(position)
            table.load(registers, slot, rows[slot], team.tile)
        for slot in T.unroll(unroll):
            team.prepare(levels, table, registers, slot, rows[slot])
            for held in T.unroll(team.held):
                values[held] = levels.apply(table.element(registers, slot, held))
            if team.item * unroll + slot < lookups.count:
                out.store(team.item * unroll + slot, values)
        require(bad == 0, "bad_index")

    return _program(lookups, chunks, threads, copy, unroll, out=lookups.floats(lookups.count))


def spread(workload: Any, chunks: int, threads: int) -> Any:
    lookups = Lookups(workload)

    @T.macro
    def share(team: Team) -> None:
        gradient = team.matrix("grad_out")
        registers, values = gradient.registers(1), team.floats()
        bag = T.alloc_var("int32", init=lookups.bag(team.item))
        gradient.load(registers, 0, bag, team.tile)
        factor, used = lookups.factor(team.item, as_float), lookups.contributes(team.item)
        for held in T.unroll(team.held):
            values[held] = T.Select(used, gradient.element(registers, 0, held) * factor, T.float32(0))
        team.matrix("values").store(team.item, values)

    return _program(lookups, chunks, threads, share, values=lookups.floats(lookups.count))


def dot(workload: Any, chunks: int, threads: int) -> Any:
    lookups = Lookups(workload)
    dtype = lookups.problem.dtype

    @T.macro
    def multiply(team: Team) -> None:
        table, gradient, levels = team.matrix("weight"), team.matrix("grad_out"), Quantizer(lookups)
        weights, gradients, total = table.registers(1), gradient.registers(1), T.alloc_local((1,), "float32")
        row = T.alloc_var("int32", init=lookups.row(team.item))
        bag = T.alloc_var("int32", init=lookups.bag(team.item))
        total[0] = 0
        for tile in T.serial(team.layout.tiles):
            table.load(weights, 0, row, tile)
            gradient.load(gradients, 0, bag, tile)
            if tile == 0:
                team.prepare(levels, table, weights, 0, row)
            for held in T.unroll(team.held):
                if team.owns_element(tile, held):
                    total[0] += gradient.element(gradients, 0, held) * levels.apply(table.element(weights, 0, held))
        team.reduce(total, operator.add)
        if team.lane == 0:
            result = T.Select(lookups.contributes(team.item), total[0], T.float32(0))
            lookups.buffers["grad_per_sample_weights"][team.item] = T.cast(result, dtype)

    result = TensorSpec((lookups.count,), dtype)
    return _program(lookups, chunks, threads, multiply, whole_rows=True, grad_per_sample_weights=result)


def clip(workload: Any, chunks: int, threads: int) -> Any:
    """Lookups of the same row store the same zeros, so their order does not matter."""
    lookups = Lookups(workload)

    @T.macro
    def zero_clamped(team: Team) -> None:
        table, levels = team.matrix("weight"), Quantizer(lookups)
        registers = table.registers(1)
        row = T.alloc_var("int32", init=lookups.row(team.item))
        table.load(registers, 0, row, team.tile)
        team.prepare(levels, table, registers, 0, row)
        for held in T.unroll(team.held):
            if T.And(team.owns_element(team.tile, held), T.Not(levels.passes(table.element(registers, 0, held)))):
                lookups.buffers["grad"][wide(team.item if lookups.problem.sparse else row), team.column(held)] = 0

    return _program(lookups, chunks, threads, zero_clamped)
