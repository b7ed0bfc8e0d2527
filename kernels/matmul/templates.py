"""The strategies that the family's ops share. Kernels are named, so TileLang is not imported."""

from typing import Any

import autotune

from ..passes import FIXED_GRID_PASS_CONFIGS, PASS_CONFIGS
from ..spaces import space_file
from . import copies
from . import cpu_geometry as cpu
from . import cuda_defaults as defaults
from . import cuda_geometry as cuda

# TileLang pipelines these kernels, guards their copies and places their barriers.
_PIPELINED = {
    "tl.disable_warp_specialized": True,
    "tl.disable_wgmma": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 1,
}


def _template(device: str, kernel: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{kernel}", device=device, space=space_file("matmul"), strided=True, **options
    )


def _tiled(name: str, **options: Any) -> autotune.Template:
    shared: dict[str, Any] = {"layouts": copies.for_vectors, "pass_configs": _PIPELINED, "scratch": ["partials"]}
    return _template("cuda", f"cuda_tiled:{name}", **shared, **options)


def _on_cpu(kernel: str, **options: Any) -> autotune.Template:
    passes = FIXED_GRID_PASS_CONFIGS["cpu"]
    return _template("cpu", kernel, layouts=copies.on_cpu, scratch=["partials"], pass_configs=passes, **options)


TEMPLATES = (
    _template(
        "cuda",
        "cuda_hopper:hopper",
        covers=cuda.hopper_covers,
        valid=cuda.hopper_valid,
        default=defaults.hopper,
        layouts=copies.for_tma,
        scratch=["partials"],
        pass_configs=PASS_CONFIGS["cuda"],
    ),
    _tiled("mma", covers=cuda.mma_covers, valid=cuda.mma_valid, default=defaults.mma),
    _tiled("fma", covers=cuda.fma_covers, valid=cuda.fma_valid, default=defaults.fma),
    _on_cpu("cpu_dots:dots", covers=cpu.dots_covers, valid=cpu.dots_valid, default=cpu.dots_default),
    _on_cpu("cpu_blocked:blocked", covers=cpu.blocked_covers, valid=cpu.blocked_valid, default=cpu.blocked_default),
)
