"""For each CPU strategy: the workloads that it covers, the configs that are valid, and the default."""

import torch

from autotune import Device, Workload

from ...pieces.sizes import HALF_VECTOR
from ..problem import Problem, supported
from .geometry import LONGEST_RUN, Matrix, along_planes

_SHORT_PLANE = 16
_LANES = 64  # g++ unrolls a loop of 16 or fewer before it vectorises, and then shuffles each element
_MOST_CHANNELS = 2**14  # of `rows`, which keeps every channel's sums on the stack
_SMOOTH = ("silu", "gelu", "gelu_tanh")
_WORTH_THREADS = 32768  # elements


def _threads_help(problem: Problem, device: Device) -> bool:
    return device.units > 1 and problem.x.numel >= _WORTH_THREADS


def loses_untuned(workload: Workload, device: Device) -> bool:
    """Where the default is slower than PyTorch. An op and its backward op get the same answer."""
    if device.kind != "cpu":
        return False
    problem = Problem.of(workload)
    is_smooth, is_half = problem.activation in _SMOOTH, problem.x.itemsize == 2
    if not (is_smooth or is_half):
        return False
    # These are bound by arithmetic, of which ours have more: sums in float64, and each slope once in each pass.
    if not has_wide_vectors():
        return True
    if not is_half or rows_default(workload, device):
        return False
    length = along_planes(problem)[-1]
    is_ragged = length % HALF_VECTOR != 0
    if is_smooth or columns_covers(workload) or (is_ragged and length < _LANES):
        return True
    return problem.x.dtype == "float16" and is_ragged


def has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def channel_valid(workload: Workload, device: Device, block: int, parallel: bool) -> bool:
    problem = Problem.of(workload)
    if not 0 < block <= (max(2 * problem.plane, _LANES) if problem.reduces else 8):  # inference sums nothing
        return False
    return device.units > 1 or not parallel


def channel_default(workload: Workload, device: Device) -> dict[str, int] | None:
    problem = Problem.of(workload)
    if columns_covers(workload) or rows_default(workload, device):
        return None
    block = _LANES if problem.reduces else 8
    # With few channels, only a second pass that goes by planes has work for every thread.
    persistent = problem.reduces and (problem.channels >= 4 * device.units or problem.channels % device.units == 0)
    return {"block": block, "persistent": persistent, "parallel": _threads_help(problem, device)}


def rows_covers(workload: Workload) -> bool:
    """A long row must divide into runs."""
    problem = Problem.of(workload)
    if not supported(workload) or problem.plane > _LANES or problem.channels > _MOST_CHANNELS:
        return False
    matrix = Matrix.of(problem, 1)
    return matrix.length >= min(matrix.width, _SHORT_PLANE)


def rows_valid(workload: Workload, device: Device, block: int, parallel: bool) -> bool:
    return 0 < block <= LONGEST_RUN and (device.units > 1 or not parallel)


def rows_default(workload: Workload, device: Device) -> dict[str, int] | None:
    """Longer planes need enough samples to pay for a table of coefficients as wide as one."""
    problem = Problem.of(workload)
    converts_badly = (
        problem.x.itemsize == 2 and problem.plane % HALF_VECTOR != 0 and problem.samples >= 8 * device.units
    )
    if not rows_covers(workload) or not (problem.plane <= _SHORT_PLANE or converts_badly):
        return None
    return {"block": 256, "parallel": _threads_help(problem, device)}


def columns_covers(workload: Workload) -> bool:
    return supported(workload) and Problem.of(workload).plane <= _SHORT_PLANE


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
