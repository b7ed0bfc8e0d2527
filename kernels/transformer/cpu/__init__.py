"""The CPU strategy."""

from autotune import Device, Template, Workload

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import Problem, covers, layouts

_WORTH_THREADS = 2**15  # elements


def _valid(workload: Workload, device: Device, parallel: bool) -> bool:
    problem = Problem.of(workload)
    return not parallel or (device.units > 1 and problem.rows > 1 and not problem.is_large)


def _default(workload: Workload, device: Device) -> dict[str, bool]:
    is_long = Problem.of(workload).inputs["input"].numel >= _WORTH_THREADS
    return {"parallel": is_long and _valid(workload, device, parallel=True)}


TEMPLATES = (
    Template(
        f"{__name__}.rows:rows",
        device="cpu",
        space=space_file("transformer"),
        covers=covers,
        valid=_valid,
        default=_default,
        strided=True,
        layouts=layouts,
        pass_configs=PASS_CONFIGS["cpu"],
    ),
)
