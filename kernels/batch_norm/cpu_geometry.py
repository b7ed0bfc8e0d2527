"""Which configs of the CPU strategies are valid, and their defaults."""

from typing import Any

from .problem import Problem, supported

_SHORT_PLANE = 16
_WORTH_THREADS = 32768  # elements


def _threads_help(problem: Problem, device: Any) -> bool:
    return device.units > 1 and problem.x.numel >= _WORTH_THREADS


def channel_valid(workload: Any, device: Any, block: int, parallel: bool) -> bool:
    problem = Problem.of(workload)
    if not 0 < block <= (max(problem.plane, 8) if problem.reduces else 8):  # inference sums nothing
        return False
    return device.units > 1 or not parallel


def channel_default(workload: Any, device: Any) -> dict[str, Any] | None:
    problem = Problem.of(workload)
    if columns_covers(workload):
        return None
    block = 16 if problem.reduces else 8
    return {"block": block, "persistent": problem.reduces, "parallel": _threads_help(problem, device)}


def columns_covers(workload: Any) -> bool:
    return supported(workload) and Problem.of(workload).plane < _SHORT_PLANE


def columns_valid(workload: Any, device: Any, block: int, parallel: bool) -> bool:
    channels = Problem.of(workload).channels
    return 0 < block < max(4 * channels, 17) and (not parallel or (device.units > 1 and channels >= 2 * block))


def columns_default(workload: Any, device: Any) -> dict[str, Any]:
    problem = Problem.of(workload)
    block = 256 if problem.channels >= 512 else 16
    return {"block": block, "parallel": _threads_help(problem, device) and problem.channels >= 2 * block}
