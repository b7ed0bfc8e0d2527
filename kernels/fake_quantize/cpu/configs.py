"""How the CPU kernels cut a tensor into pieces, and which configs are valid. No TileLang here."""

from __future__ import annotations

import math

from autotune import Device, Workload

from ..problem import Problem, run_time_sizes

_LONGEST_PIECE = 4096  # its parameters and sums stay in the first two levels of cache
_WORTH_THREADS = 32768  # elements
_MOST_SUMMED_CHANNELS = 65536  # their sums are on the thread's stack, and take 1 MiB


def piece_length(problem: Problem, piece: int) -> int:
    """Where the channels repeat soon, whole periods: every piece then has the same parameters."""
    whole = math.lcm(problem.period, 8)
    return piece if problem.one_channel or whole > _LONGEST_PIECE else whole * max(piece // whole, 1)


def task_count(problem: Problem, device: Device, piece: int) -> int:
    """A task has sums for every channel, which must stay small beside the tensor."""
    if problem.reduces and problem.channels > _MOST_SUMMED_CHANNELS:
        return 0
    most = problem.outer * problem.inner // 32 if problem.reduces else device.units
    return min(device.units, problem.numel // piece_length(problem, piece), most)


def valid(workload: Workload, device: Device, piece: int, parallel: bool) -> bool:
    if not 0 < piece <= _LONGEST_PIECE or piece % 8:
        return False
    return not parallel or task_count(Problem.of(workload), device, piece) > 1


def default(workload: Workload, device: Device) -> dict[str, int]:
    return {
        "piece": 256,
        "parallel": Problem.of(workload).numel >= _WORTH_THREADS and valid(workload, device, 256, True),
    }


def generic_sizes(workload: Workload) -> dict[str, int | tuple[int]]:
    return {**run_time_sizes(workload), "partials": (2 * Problem.of(workload).channels,), "bad_zero_point": (1,)}
