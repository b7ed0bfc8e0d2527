"""The strategies that all four batch-norm ops share. Kernels are named, so TileLang is not imported."""

from functools import partial
from typing import Any

import autotune

from ..passes import PASS_CONFIGS
from ..spaces import space_file
from . import cpu_geometry as cpu
from . import cuda_geometry as cuda
from . import generic_geometry as generic
from .problem import layouts, supported


def _template(device: str, kernel: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{kernel}",
        device=device,
        space=None if "generic" in options else space_file("batch_norm"),
        layouts=layouts,
        pass_configs=PASS_CONFIGS[device],
        **options,
    )


_cuda, _cpu = partial(_template, "cuda"), partial(_template, "cpu")
TEMPLATES = (
    _cuda("cuda_flat:flat", covers=cuda.flat_covers, valid=cuda.flat_valid, default=cuda.flat_default),
    _cuda(
        "cuda_channel:channel",
        covers=cuda.channel_covers,
        valid=cuda.channel_valid,
        default=cuda.channel_default,
        scratch=["partials"],
    ),
    _cuda(
        "cuda_columns:columns",
        covers=cuda.columns_covers,
        valid=cuda.columns_valid,
        default=cuda.columns_default,
        scratch=["partials"],
    ),
    _cuda(
        "cuda_grid:grid", covers=cuda.grid_covers, valid=cuda.grid_valid, default=cuda.grid_default, scratch=["mailbox"]
    ),
    _cuda(
        "cuda_generic:generic",
        covers=generic.cuda_covers,
        default=generic.cuda_default,
        generic=generic.cuda_sizes,
        scratch=["partials"],
    ),
    _cpu("cpu:generic", covers=supported, default=generic.cpu_default, generic=generic.cpu_sizes),
    _cpu(
        "cpu:channel", covers=supported, valid=cpu.channel_valid, default=cpu.channel_default, scratch=["coefficients"]
    ),
    _cpu("cpu:columns", covers=cpu.columns_covers, valid=cpu.columns_valid, default=cpu.columns_default),
)
