"""Bytes and flops. They count the rows that are looked up; only a dense gradient counts the table, which it writes."""

from autotune import TensorSpec, Workload

from .arguments import bag_count
from .problem import Problem

_QUANTIZING_FLOPS = 8  # for each element: the range, the level, its clamping and the way back


def _cost(workload: Workload, rows_moved: int, flops_per_element: int) -> tuple[int, int]:
    problem, lookups = Problem.of(workload), workload["input"].numel
    small = sum(spec.nbytes for name, spec in problem.tensors.items() if name in ("input", "offsets", "bag_of"))
    small += lookups * (problem.itemsize * problem.weighted + 8 * problem.has_scales)
    flops = flops_per_element + problem.weighted + _QUANTIZING_FLOPS * problem.quantizes
    return rows_moved * problem.dim * problem.itemsize + small, flops * lookups * problem.dim


def lookups(workload: Workload, input: TensorSpec) -> tuple[int, int]:
    return _cost(workload, 2 * input.numel, 0)


def bags(workload: Workload, input: TensorSpec) -> tuple[int, int]:
    return _cost(workload, input.numel + bag_count(workload), 1)


def table(workload: Workload, grad_out: TensorSpec, num_weights: int) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + num_weights, 1)


def sparse_values(workload: Workload, grad_out: TensorSpec, input: TensorSpec, mode: str) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + input.numel, int(mode == "mean"))


def sample_weights(workload: Workload, grad_out: TensorSpec, input: TensorSpec) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + input.numel, 2)


def clipping(workload: Workload, input: TensorSpec) -> tuple[int, int]:
    return _cost(workload, input.numel, 0)
