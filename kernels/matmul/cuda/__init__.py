"""The CUDA strategies.

- `hopper`: TMA and wgmma, on an H100. It is the fastest wherever TMA can read the operands.
- `mma`: tensor cores, on any card and for any size.
- `fma`: exact float32, which tensor cores do not have.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from .. import layouts
from . import configs

# TileLang pipelines these kernels, guards their copies and places their barriers.
_PIPELINED = {
    "tl.disable_warp_specialized": True,
    "tl.disable_wgmma": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 1,
}
_template = partial(autotune.Template, device="cuda", space=space_file("matmul"), strided=True, scratch=["partials"])

TEMPLATES = (
    _template(
        f"{__name__}.hopper:hopper",
        covers=configs.hopper_covers,
        valid=configs.valid_if(configs.hopper_fits),
        default=configs.hopper_default,
        layouts=layouts.for_tma,
        pass_configs=PASS_CONFIGS["cuda"],
    ),
    _template(
        f"{__name__}.mma:mma",
        covers=configs.mma_covers,
        valid=configs.valid_if(configs.mma_fits),
        default=configs.mma_default,
        layouts=layouts.for_vectors,
        pass_configs=_PIPELINED,
    ),
    _template(
        f"{__name__}.fma:fma",
        covers=configs.fma_covers,
        valid=configs.valid_if(configs.fma_fits),
        default=configs.fma_default,
        layouts=layouts.for_vectors,
        pass_configs=_PIPELINED,
    ),
)
