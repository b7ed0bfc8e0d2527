"""The `rows` strategy: the tensor is a matrix with a row for each sample, and a task takes some of the rows.

It suits channels-last and (N, C). Memory is read in order, and there is work for every thread however few the channels
are. Each column has sums and coefficients of its own, so a row can just as well hold several samples, or short planes.
"""

import math

import tilelang.language as T

from autotune import Device, Workload

from ...pieces.signatures import ABSENT
from ...pieces.types import Buffer, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations
from .geometry import Matrix
from .runs import Runs
from .task import Task, alloc_coefficients, column_of, stored_tensor, with_wide_vectors

_LEAST_ROWS = 8  # in a part, which has to clear and hand on a row of sums


def rows(workload: Workload, device: Device, block: int, parallel: bool) -> PrimFunc:
    problem = Problem.of(workload)
    matrix = Matrix.of(problem, block)
    # A task takes one run of a part of the rows. This many parts give every thread as many tasks.
    even = device.units // math.gcd(device.units, matrix.runs)
    parts = 1 if not parallel else even if problem.varies else max(min(even, matrix.rows // _LEAST_ROWS), 1)

    if not problem.backward:

        @T.prim_func
        def forward(
            running_mean: stored_tensor(problem.running_mean),  # (channels,), like the next three; any may be absent
            running_var: stored_tensor(problem.running_var),
            weight: stored_tensor(problem.weight),
            bias: stored_tensor(problem.bias),
            input: stored_tensor(problem.x),  # (samples, channels, plane)
            residual: stored_tensor(problem.x) if problem.residual else ABSENT,
            out: stored_tensor(problem.x),
            mean: stored_tensor(problem.saved),  # (channels,), like rstd; saved for the backward pass
            rstd: stored_tensor(problem.saved),
            affine: stored_tensor(problem.affine),  # (channels * 3,), if there is an activation to recompute
            table: T.Tensor((problem.coefficient_count, matrix.width), "float32"),
            partials: T.Tensor((parts, 2, matrix.width), "float64") if problem.reduces else ABSENT,
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            by_rows(formulas, tensors, matrix, parts, parallel, table, partials)

        return with_wide_vectors(forward, problem)

    @T.prim_func
    def backward(
        weight: stored_tensor(problem.weight),  # (channels,), like the next four; only the mean is never absent
        bias: stored_tensor(problem.bias),
        mean: stored_tensor(problem.mean),
        rstd: stored_tensor(problem.rstd),
        variance: stored_tensor(problem.variance),
        x: stored_tensor(problem.x),  # (samples, channels, plane)
        grad_out: stored_tensor(problem.x),
        out: stored_tensor(problem.x) if problem.reads_out else ABSENT,
        residual: stored_tensor(problem.x) if problem.rereads_residual else ABSENT,
        grad_input: stored_tensor(problem.x),
        grad_residual: stored_tensor(problem.x) if problem.residual else ABSENT,
        grad_weight: stored_tensor(problem.gradient),  # (channels,), like grad_bias
        grad_bias: stored_tensor(problem.gradient),
        table: T.Tensor((problem.coefficient_count, matrix.width), "float32"),
        partials: T.Tensor((parts, 2, matrix.width), "float64"),
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        by_rows(formulas, tensors, matrix, parts, parallel, table, partials)

    return with_wide_vectors(backward, problem)


@T.macro
def by_rows(
    formulas: Formulas,
    tensors: Activations,
    matrix: Matrix,
    parts: int,
    parallel: bool,
    table: Buffer,
    partials: Buffer,
) -> None:
    """`table` has what a pass needs of each column's channel, and `partials` each part's sums for each column."""
    problem, shape, length = formulas.problem, (matrix.rows, matrix.runs, matrix.length), matrix.length
    span, rest = matrix.rows // parts, matrix.rows % parts if parts > 1 else 0
    in_grid, in_loop = (matrix.runs, 1) if parallel else (1, matrix.runs)

    if problem.reduces:
        with T.Kernel(1):
            task = Task(formulas, Runs(problem, tensors, (problem.samples, problem.channels, problem.plane)), 1)
            for sample, channel, position in T.grid(matrix.fold, problem.channels, problem.plane):
                for row, value in enumerate(task.constants(channel, task.runs.first((0, channel)))):
                    table[row, _column(problem, sample, channel, position)] = value

        # The first pass. The last part also has the rows that are left over.
        with T.Kernel(parts, in_grid) as (part, outer):
            task = Task(formulas, Runs(problem, tensors, shape), length)
            for inner in T.serial(in_loop):
                run = outer + inner
                task.clear()
                for row in T.serial(span + T.Select(part == parts - 1, rest, 0)):
                    read = task.runs.load((part * span + row, run), problem.operand_count)
                    for lane in T.serial(length):
                        task.add(lane, read(lane), column_of(table, run * length + lane, problem.constant_count))
                for which, lane in T.grid(2, length):
                    first, second = task.first[lane], task.second[lane]
                    partials[part, which, run * length + lane] = T.Select(which == 0, first, second)

    with T.Kernel(1):
        _solve(formulas, tensors, matrix, parts, table, partials)

    # The second pass. TileLang would not run a ragged grid in parallel.
    if problem.varies and parts > 1:
        _write_in_turns(formulas, tensors, matrix, parts, table)
    else:
        with T.Kernel(parts, in_grid) as (part, outer):
            for inner in T.serial(in_loop):
                _write_rows(Task(formulas, Runs(problem, tensors, shape), 1), table, outer + inner, part * span, span)
        if rest > 0:
            with T.Kernel(1):
                for run in T.serial(matrix.runs):
                    _write_rows(Task(formulas, Runs(problem, tensors, shape), 1), table, run, parts * span, rest)


@T.macro
def _write_in_turns(formulas: Formulas, tensors: Activations, matrix: Matrix, parts: int, table: Buffer) -> None:
    """Nor would it use threads for parts whose size comes at run time. So they take turns at a few rows each."""
    problem, shape, lap = formulas.problem, (matrix.rows, matrix.runs, matrix.length), parts * _LEAST_ROWS
    with T.Kernel(parts, matrix.runs) as (part, run):
        task = Task(formulas, Runs(problem, tensors, shape), 1)
        for turn in T.serial(matrix.rows // lap):
            _write_rows(task, table, run, turn * lap + part * _LEAST_ROWS, _LEAST_ROWS)
    with T.Kernel(1):
        task = Task(formulas, Runs(problem, tensors, shape), 1)
        for last in T.serial(matrix.runs):
            _write_rows(task, table, last, matrix.rows // lap * lap, matrix.rows % lap)


def _column(problem: Problem, sample: Index, channel: Index, position: Index) -> Index:
    return (sample * problem.channels + channel) * problem.plane + position


@T.macro
def _solve(
    formulas: Formulas, tensors: Activations, matrix: Matrix, parts: int, table: Buffer, partials: Buffer
) -> None:
    """Each channel has a lane."""
    problem, channels = formulas.problem, formulas.problem.channels
    task = Task(formulas, Runs(problem, tensors, (problem.samples, channels, problem.plane)), channels)
    coefficients = alloc_coefficients(formulas, channels)
    if problem.reduces:
        task.clear()
        for part, sample, channel, position in T.grid(parts, matrix.fold, channels, problem.plane):
            task.first[channel] += partials[part, 0, _column(problem, sample, channel, position)]
            task.second[channel] += partials[part, 1, _column(problem, sample, channel, position)]
    for channel in T.serial(channels):
        task.solve(channel, channel, task.runs.first((0, channel)), coefficients)
    for row, sample, channel, position in T.grid(problem.coefficient_count, matrix.fold, channels, problem.plane):
        table[row, _column(problem, sample, channel, position)] = coefficients[row, channel]


@T.macro
def _write_rows(task: Task, table: Buffer, run: Index, start: Index, count: int) -> None:
    length = task.runs.length
    for row in T.serial(count):
        task.write_run((start + row, run), lambda lane: column_of(table, run * length + lane))
