"""The `columns` strategy: a task takes `block` adjacent channels, and is vectorised across them.

It suits many channels with planes that are too short to vectorise along, and few samples.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT
from ...pieces.types import Index, PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations
from .runs import Runs
from .task import Task, alloc_coefficients, column_of, stored_tensor, with_wide_vectors


def columns(workload: Workload, block: int, parallel: bool) -> PrimFunc:
    problem = Problem.of(workload)
    block = min(block, problem.channels)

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
            momentum: T.float32,
            eps: T.float32,
        ) -> None:
            formulas = Forward(problem, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            by_columns(formulas, tensors, block, parallel)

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
        eps: T.float32,
    ) -> None:
        formulas = Backward(problem, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        by_columns(formulas, tensors, block, parallel)

    return with_wide_vectors(backward, problem)


@T.macro
def by_columns(formulas: Formulas, tensors: Activations, block: int, parallel: bool) -> None:
    groups, rest = divmod(formulas.problem.channels, block)
    with T.Kernel(groups if parallel else 1) as outer:
        for inner in T.serial(1 if parallel else groups):
            both_passes(formulas, tensors, block, (outer + inner) * block, block)
    # The last channels have a grid of their own, since TileLang would not run a ragged one in parallel.
    if rest > 0:
        with T.Kernel(1):
            for _ in T.serial(1):
                both_passes(formulas, tensors, rest, groups * block, rest)


@T.macro
def both_passes(formulas: Formulas, tensors: Activations, lanes: int, start: Index, size: Index) -> None:
    """For `size` channels from `start` on. Each has one of the task's `lanes`."""
    problem = formulas.problem
    runs = Runs(problem, tensors, (problem.samples, problem.channels, problem.plane))
    task, coefficients = Task(formulas, runs, lanes), alloc_coefficients(formulas, lanes)
    if problem.reduces:
        task.clear()
        for sample, lane, position in T.grid(problem.samples, size, problem.plane):
            constants = task.constants(start + lane, runs.first((0, start + lane)))
            task.add(lane, runs.read((sample, start + lane), position), constants)
    for lane in T.serial(size):
        task.solve(lane, start + lane, runs.first((0, start + lane)), coefficients)
    for sample, lane, position in T.grid(problem.samples, size, problem.plane):
        task.write((sample, start + lane), position, column_of(coefficients, lane))
