"""How the CPU kernels cut a product into tiles and patches, and which configs are valid. No TileLang here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from autotune import Device, Workload

from ...pieces.sizes import ceil_div
from ..problem import Problem, first_product, round_up, spans_fit_int32, supported

_PATCH_ROWS = 6  # of four vectors each with 32 registers, or of two with 16: that leaves enough for the operands
_WORTH_THREADS = 1 << 19  # products
_FEW = 16  # rows or columns
_TYPICAL = 96  # of a size that varies: its default is the same for all ranges, so that it is built once
_MOST_LOCAL_BYTES = 2 << 20  # a task's buffers may be on its thread's stack


class Blocking(NamedTuple):
    """A task computes a tile of `rows` by `columns`, in patches whose sums stay in registers for `depth` steps."""

    problem: Problem
    rows: int
    columns: int
    depth: int
    patch_rows: int
    patch_columns: int
    parallel: bool

    @classmethod
    def of(cls, workload: Workload, rows: int, columns: int, depth: int, lanes: int, parallel: bool) -> Blocking:
        """The knobs are upper limits: rows and depth are shared out evenly, unless they vary."""
        problem, patch_rows = Problem.of(workload), _PATCH_ROWS
        if problem.varies != "rows":
            patch_rows, rows = _even_part(problem.rows, patch_rows), _even_part(problem.rows, rows)
        if problem.varies != "depth":
            depth = _even_part(problem.depth, depth)
        columns = min(columns, round_up(problem.columns, lanes))
        return cls(problem, round_up(rows, patch_rows), columns, depth, patch_rows, lanes, parallel)

    @property
    def vector(self) -> int:
        return 16 if self.patch_columns > 16 else 8

    @property
    def tiles(self) -> tuple[int, int]:
        return ceil_div(self.problem.rows, self.rows), ceil_div(self.problem.columns, self.columns)

    @property
    def partials_shape(self) -> tuple[int, int]:
        return self.problem.rows, self.tiles[1] * self.columns

    @property
    def is_staged(self) -> bool:
        """TileLang uses threads only where tasks fill an array exactly, so ragged tiles go through a padded one."""
        return self.parallel and self.tiles[1] > 1 and self.problem.columns % self.columns > 0


def _even_part(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


def _typical(problem: Problem) -> Problem:
    if problem.varies is None:
        return problem
    return replace(problem, rows=_TYPICAL) if problem.varies == "rows" else replace(problem, depth=_TYPICAL)


def blocked_covers(workload: Workload) -> bool:
    return supported(workload) and spans_fit_int32(workload)


def blocked_valid(
    workload: Workload, device: Device, rows: int, columns: int, depth: int, lanes: int, parallel: bool
) -> bool:
    if min(rows, columns, depth, lanes) < 1 or columns % lanes:
        return False
    blocking = Blocking.of(workload, rows, columns, depth, lanes, parallel)
    problem = blocking.problem
    typical = _typical(problem)
    most_rows, most_depth = max(problem.rows, typical.rows), max(problem.depth, typical.depth)
    limits = ((rows, most_rows, 24), (columns, problem.columns, 64), (depth, most_depth, 64))
    return (
        all(limit <= max(2 * size - 1, least) for limit, size, least in (*limits, (lanes, problem.columns, 16)))
        and 4 * (rows * columns + (rows + columns) * depth) <= _MOST_LOCAL_BYTES
        and (not parallel or (device.units > 1 and (blocking.tiles != (1, 1) or problem.varies == "rows")))
    )


def _threads(problem: Problem, device: Device) -> int:
    return device.units if problem.rows * problem.columns * problem.depth >= _WORTH_THREADS else 1


def _within(sizes: tuple[int, ...], size: int) -> int:
    return next((each for each in sizes if each < 2 * size), sizes[-1])


def blocked_default(workload: Workload, device: Device) -> dict[str, int]:
    problem = _typical(Problem.of(workload))
    has_32_registers = torch.backends.cpu.get_cpu_capability() == "AVX512"
    lanes = _within((64, 32, 16), problem.columns) if has_32_registers else 16
    tasks = _threads(problem, device)
    depth = _within((256, 128, 64), problem.depth)
    for most_rows, most_columns in ((384, 256), (192, 256), (192, 128), (192, 64), (96, 64), (48, 64), (24, 64)):
        rows = min(most_rows, _within((384, 192, 96, 48, 24), problem.rows))
        columns = min(most_columns, _within((256, 128, 64), problem.columns))
        count = ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
        if count >= 0.8 * round_up(count, tasks):  # the threads are evenly busy
            break
    parallel = tasks > 1 and (count > 1 or problem.varies == "rows")
    return {"rows": rows, "columns": columns, "depth": depth, "lanes": lanes, "parallel": parallel}


def fused_covers(workload: Workload, device: Device) -> bool:
    return blocked_covers(first_product(workload))


def fused_valid(workload: Workload, device: Device, **facts: Any) -> bool:
    """Ragged tiles take no threads, since a second pass over the result is what the fusion saves."""
    first = first_product(workload)
    knobs = {name: facts[name] for name in ("rows", "columns", "depth", "lanes", "parallel")}
    totals = (1 + ("up_weight" in workload.tensors)) * knobs["rows"] * knobs["columns"]
    fits = 4 * (totals + (knobs["rows"] + knobs["columns"]) * knobs["depth"]) <= _MOST_LOCAL_BYTES
    return fits and blocked_valid(first, device, **knobs) and not Blocking.of(first, **knobs).is_staged


def fused_default(workload: Workload, device: Device) -> dict[str, Any]:
    knobs: dict[str, Any] = blocked_default(first_product(workload), device)
    return knobs if fused_valid(workload, device, **knobs) else knobs | {"parallel": False}


def dots_covers(workload: Workload) -> bool:
    """Few rows or columns cannot repay a transposing copy."""
    if not blocked_covers(workload):
        return False
    problem = Problem.of(workload)
    return problem.right.transposed and not problem.left.transposed and min(problem.rows, problem.columns) <= _FEW


def dots_go_by_rows(problem: Problem) -> bool:
    """Whether the rows are the many, and the columns the few."""
    return problem.columns <= _FEW if problem.varies else problem.rows >= problem.columns


def dots_valid(workload: Workload, device: Device, lanes: int, parallel: bool) -> bool:
    problem = Problem.of(workload)
    return (
        lanes.bit_count() == 1
        and 0 < lanes <= max(problem.depth, 16)
        and (not parallel or min(device.units, max(problem.rows, problem.columns)) > 1)
    )


def dots_default(workload: Workload, device: Device) -> dict[str, int] | None:
    problem = Problem.of(workload)
    if min(problem.rows, problem.columns) > 4 or problem.depth < 32:
        return None
    return {
        "lanes": 64 if problem.depth >= 256 else 16,
        "parallel": _threads(problem, device) > 1 and max(problem.rows, problem.columns) > 1,
    }
