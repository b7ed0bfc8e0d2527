"""The `channel` strategy: a task takes one channel, and is vectorised along its plane. It suits most shapes.

If `persistent`, a channel is written right after it is summed, while it is in cache. Otherwise all channels are summed
first, and the results are written in the order of memory.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.buffers import opaque
from ...pieces.passes import with_fixed_grid
from ...pieces.signatures import ABSENT
from ...pieces.types import Buffer, Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations
from .geometry import along_planes
from .runs import Runs
from .task import Task, alloc_coefficients, column_of, stored_tensor, with_wide_vectors


def channel(workload: Workload, block: int, persistent: bool, parallel: bool) -> PrimFunc:
    problem = Problem.of(workload)
    count, block = problem.coefficient_count, min(block, along_planes(problem)[-1])
    has_fixed_grid = persistent or not (parallel and problem.varies)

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
            coefficients: ABSENT if persistent else T.Tensor((problem.channels, count), "float32"),
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            if persistent:
                while_in_cache(formulas, tensors, block, parallel)
            else:
                in_memory_order(formulas, tensors, coefficients, block, parallel)

        return with_fixed_grid(with_wide_vectors(forward, problem), has_fixed_grid)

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
        coefficients: ABSENT if persistent else T.Tensor((problem.channels, count), "float32"),
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        if persistent:
            while_in_cache(formulas, tensors, block, parallel)
        else:
            in_memory_order(formulas, tensors, coefficients, block, parallel)

    return with_fixed_grid(with_wide_vectors(backward, problem), has_fixed_grid)


@T.macro
def while_in_cache(formulas: Formulas, tensors: Activations, lanes: int, parallel: bool) -> None:
    problem = formulas.problem
    channels = problem.channels
    # The grid's tasks are spread over PyTorch's threads. One task with a loop keeps the work on the caller's thread.
    with T.Kernel(channels if parallel else 1) as outer:
        for inner in T.serial(1 if parallel else channels):
            task = Task(formulas, Runs(problem, tensors, along_planes(problem)), lanes)
            channel = outer + inner
            own = alloc_coefficients(formulas, 1)
            _solve_channel(task, channel, own)
            for sample in T.serial(problem.samples):
                _write_plane(task, sample, channel, own)


@T.macro
def in_memory_order(formulas: Formulas, tensors: Activations, coefficients: Buffer, lanes: int, parallel: bool) -> None:
    problem, count = formulas.problem, formulas.problem.coefficient_count
    channels, planes = problem.channels, problem.samples * problem.channels

    # The first pass leaves every channel's coefficients in scratch memory. In inference it is too short for threads.
    sums_in_parallel = parallel and problem.reduces
    with T.Kernel(channels if sums_in_parallel else 1) as outer:
        for inner in T.serial(1 if sums_in_parallel else channels):
            task = Task(formulas, Runs(problem, tensors, along_planes(problem)), lanes)
            channel = outer + inner
            own = alloc_coefficients(formulas, 1)
            _solve_channel(task, channel, own)
            for row in T.serial(count):
                coefficients[channel, row] = own[row, 0]

    # The second pass has a task for each plane.
    with T.Kernel(planes if parallel else 1) as outer:
        for inner in T.serial(1 if parallel else planes):
            index = outer + inner
            own = alloc_coefficients(formulas, 1)
            for row in T.serial(count):
                own[row, 0] = coefficients[index % channels, row]
            task = Task(formulas, Runs(problem, tensors, along_planes(problem)), 1)
            _write_plane(task, index // channels, index % channels, own)


@T.macro
def _solve_channel(task: Task, channel: Index, coefficients: Buffer) -> None:
    """The first pass. Separate lanes let the compiler vectorise without reordering additions."""
    problem, lanes, runs = task.problem, task.lanes, task.runs
    first = runs.first((0, channel, 0))
    if problem.reduces:
        chunks, rest = runs.length // lanes, runs.length % lanes
        constants = [opaque(each) for each in task.constants(channel, first)]
        task.clear()
        for sample, run in T.grid(problem.samples, along_planes(problem)[2]):
            read = runs.load((sample, channel, run), problem.operand_count)
            for chunk in T.serial(chunks):
                for lane in T.serial(lanes):
                    task.add(lane, read(chunk * lanes + lane), constants)
            for lane in T.serial(rest):
                task.add(lane, read(chunks * lanes + lane), constants)
        for lane in T.serial(1, lanes):
            task.first[0] += task.first[lane]
            task.second[0] += task.second[lane]
    task.solve(0, channel, first, coefficients)


@T.macro
def _write_plane(task: Task, sample: Index, channel: Index, coefficients: Buffer) -> None:
    for run in T.serial(along_planes(task.problem)[2]):
        task.write_run((sample, channel, run), lambda _: column_of(coefficients, 0))
