"""The `generic` strategy: one build serves many shapes, since the sizes are parameters of the kernel.

For a plane of 1 it is `columns`, with `group` channels in a task. Otherwise `group` is 0, and it is `channel`.
"""

import tilelang.language as T

from autotune import Workload

from ...pieces.signatures import ABSENT, as_size
from ...pieces.types import PrimFunc
from ..formulas import Backward, Formulas, Forward
from ..problem import Problem
from ..tensors import Activations
from .channel import while_in_cache
from .columns import both_passes
from .task import stored_tensor_of_any_size, with_wide_vectors


def generic(workload: Workload, group: int) -> PrimFunc:
    problem = Problem.of(workload)

    if not problem.backward:

        @T.prim_func
        def forward(
            running_mean: stored_tensor_of_any_size(problem.running_mean),
            running_var: stored_tensor_of_any_size(problem.running_var),
            weight: stored_tensor_of_any_size(problem.weight),
            bias: stored_tensor_of_any_size(problem.bias),
            input: stored_tensor_of_any_size(problem.x),
            residual: stored_tensor_of_any_size(problem.x) if problem.residual else ABSENT,
            out: stored_tensor_of_any_size(problem.x),
            mean: stored_tensor_of_any_size(problem.saved),
            rstd: stored_tensor_of_any_size(problem.saved),
            affine: stored_tensor_of_any_size(problem.affine),
            momentum: T.float32,
            eps: T.float32,
            samples: T.int64,
            channels: T.int64,
            plane: T.int64,
        ) -> None:
            sized = problem.with_sizes(as_size(samples), as_size(channels), 1 if group else as_size(plane))
            formulas = Forward(sized, running_mean, running_var, weight, bias, mean, rstd, affine, momentum, eps)
            tensors = Activations(operands=[input], residual=residual, results=[out])
            _launch(formulas, tensors, group)

        return with_wide_vectors(forward, problem)

    @T.prim_func
    def backward(
        weight: stored_tensor_of_any_size(problem.weight),
        bias: stored_tensor_of_any_size(problem.bias),
        mean: stored_tensor_of_any_size(problem.mean),
        rstd: stored_tensor_of_any_size(problem.rstd),
        variance: stored_tensor_of_any_size(problem.variance),
        x: stored_tensor_of_any_size(problem.x),
        grad_out: stored_tensor_of_any_size(problem.x),
        out: stored_tensor_of_any_size(problem.x) if problem.reads_out else ABSENT,
        residual: stored_tensor_of_any_size(problem.x) if problem.rereads_residual else ABSENT,
        grad_input: stored_tensor_of_any_size(problem.x),
        grad_residual: stored_tensor_of_any_size(problem.x) if problem.residual else ABSENT,
        grad_weight: stored_tensor_of_any_size(problem.gradient),
        grad_bias: stored_tensor_of_any_size(problem.gradient),
        eps: T.float32,
        samples: T.int64,
        channels: T.int64,
        plane: T.int64,
    ) -> None:
        sized = problem.with_sizes(as_size(samples), as_size(channels), 1 if group else as_size(plane))
        formulas = Backward(sized, weight, bias, mean, rstd, variance, grad_weight, grad_bias, eps)
        tensors = Activations(operands=[x, grad_out, out, residual], results=[grad_input, grad_residual])
        _launch(formulas, tensors, group)

    return with_wide_vectors(backward, problem)


@T.macro
def _launch(formulas: Formulas, tensors: Activations, group: int) -> None:
    problem = formulas.problem
    if group == 0:
        while_in_cache(formulas, tensors, lanes=32, parallel=True)
    else:
        groups = (problem.channels + group - 1) // group
        with T.Kernel(1) as outer:  # on one thread: TileLang cannot prove that these groups do not overlap
            for inner in T.serial(groups):
                start = (outer + inner) * group
                both_passes(formulas, tensors, group, start, T.min(group, problem.channels - start))
