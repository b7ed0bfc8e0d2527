"""Bytes and flops. They count the rows that are looked up; only a dense gradient counts the table, which it writes."""

from typing import Any

from .arguments import bag_count
from .problem import Problem

_QUANTIZING_FLOPS = 8  # for each element: the range, the level, its clamping and the way back


def _cost(workload: Any, rows_moved: int, flops_per_element: int) -> tuple[int, int]:
    problem, lookups = Problem.of(workload), workload["input"].numel
    small = sum(spec.nbytes for name, spec in problem.tensors.items() if name in ("input", "offsets", "bag_of"))
    small += lookups * (problem.itemsize * problem.weighted + 8 * ("scale" in problem.tensors))
    flops = flops_per_element + problem.weighted + _QUANTIZING_FLOPS * (problem.quant_max is not None)
    return rows_moved * problem.dim * problem.itemsize + small, flops * lookups * problem.dim


def lookups(workload: Any, input: Any) -> tuple[int, int]:
    return _cost(workload, 2 * input.numel, 0)


def bags(workload: Any, input: Any) -> tuple[int, int]:
    return _cost(workload, input.numel + bag_count(workload), 1)


def table(workload: Any, grad_out: Any, num_weights: int) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + num_weights, 1)


def sparse_values(workload: Any, grad_out: Any, input: Any, mode: str) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + input.numel, int(mode == "mean"))


def sample_weights(workload: Any, grad_out: Any, input: Any) -> tuple[int, int]:
    return _cost(workload, grad_out.shape[0] + input.numel, 2)


def clipping(workload: Any, input: Any) -> tuple[int, int]:
    return _cost(workload, input.numel, 0)
