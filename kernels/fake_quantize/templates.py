"""The strategies and the options that the family's ops share. Kernels are named, so TileLang is not imported."""

from functools import partial
from typing import Any

import autotune

from ..passes import FIXED_GRID_PASS_CONFIGS
from ..spaces import space_file
from . import checking
from . import cpu_geometry as cpu
from . import cuda_geometry as cuda
from .problem import Problem, layouts, mask_of, run_time_sizes, supported


def _template(device: str, kernel: str, covers: Any = supported, **options: Any) -> autotune.Template:
    space = None if "generic" in options else space_file("fake_quantize")
    shared: dict[str, Any] = {"layouts": layouts, "pass_configs": FIXED_GRID_PASS_CONFIGS[device], "covers": covers}
    return autotune.Template(f"{__package__}.{kernel}", device=device, space=space, **shared, **options)


def _on_cpu(**options: Any) -> tuple[autotune.Template, ...]:
    return (
        _template("cpu", "cpu:pieces", valid=cpu.valid, default=cpu.default, scratch=["partials"], **options),
        _template("cpu", "cpu:generic", generic=cpu.generic_sizes, scratch=["partials"], **options),
    )


_cuda = partial(_template, "cuda")
_cuda_sums = partial(_cuda, scratch=["partials"])
_FLAT = (
    _cuda("cuda_flat:flat", valid=cuda.flat_valid, default=cuda.flat_default),
    _cuda("cuda_flat:generic", default=cuda.generic_flat_default, generic=run_time_sizes),
)
ELEMENTWISE = (*_FLAT, *_on_cpu())
_OUT_OF_RANGE = autotune.ArgumentError("each zero_point must be between quant_min and quant_max")
CHECKING_ZERO_POINTS = (*_FLAT, *_on_cpu(raises={"bad_zero_point": _OUT_OF_RANGE}))
REDUCING = (
    _cuda_sums("cuda_sums:planes", covers=cuda.planes_covers, valid=cuda.sums_valid, default=cuda.sums_default),
    _cuda_sums("cuda_sums:columns", covers=cuda.columns_covers, valid=cuda.sums_valid, default=cuda.sums_default),
    _cuda_sums("cuda_sums:generic", default=cuda.generic_sums_default, generic=cuda.generic_sums_sizes),
    *_on_cpu(),
)


def _cost(workload: Any) -> tuple[int, int]:
    problem = Problem.of(workload)
    x = problem.x
    if problem.reduces:
        return 3 * x.nbytes, 14 * x.numel
    return 2 * x.nbytes + (0 if problem.learnable else mask_of(x).nbytes), (7 if problem.forward else 1) * x.numel


# Not a `partial` of `autotune.op`: as a decorator, that would be hashed on import, with all the code that it reaches.
OPTIONS: dict[str, Any] = {
    "zeros_if_empty": True,
    "autocast": "keep",
    "tolerance": 0,
    "inputs": checking.INPUTS,
    "cost": _cost,
}
