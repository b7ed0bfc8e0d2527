"""For each CPU strategy: the workloads that it covers, the configs that are valid, and the default."""

from autotune import Device, Workload

from ..problem import Problem, supported

_SHORT_PLANE = 16
_WORTH_THREADS = 32768  # elements


def _threads_help(problem: Problem, device: Device) -> bool:
    return device.units > 1 and problem.x.numel >= _WORTH_THREADS


def channel_valid(workload: Workload, device: Device, block: int, parallel: bool) -> bool:
    problem = Problem.of(workload)
    if not 0 < block <= (max(problem.plane, 8) if problem.reduces else 8):  # inference sums nothing
        return False
    return device.units > 1 or not parallel


def channel_default(workload: Workload, device: Device) -> dict[str, int] | None:
    problem = Problem.of(workload)
    if columns_covers(workload):
        return None
    block = 16 if problem.reduces else 8
    return {"block": block, "persistent": problem.reduces, "parallel": _threads_help(problem, device)}


def columns_covers(workload: Workload) -> bool:
    return supported(workload) and Problem.of(workload).plane < _SHORT_PLANE


def columns_valid(workload: Workload, device: Device, block: int, parallel: bool) -> bool:
    channels = Problem.of(workload).channels
    return 0 < block < max(4 * channels, 17) and (not parallel or (device.units > 1 and channels >= 2 * block))


def columns_default(workload: Workload, device: Device) -> dict[str, int]:
    problem = Problem.of(workload)
    block = 256 if problem.channels >= 512 else 16
    return {"block": block, "parallel": _threads_help(problem, device) and problem.channels >= 2 * block}


def generic_default(workload: Workload) -> dict[str, int]:
    return {"group": 0 if Problem.of(workload).plane > 1 else 256}


def generic_sizes(workload: Workload) -> dict[str, int]:
    """The values of the kernel's integer parameters for one call."""
    problem = Problem.of(workload)
    return {"samples": problem.samples, "channels": problem.channels, "plane": problem.plane}
