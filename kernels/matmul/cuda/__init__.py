"""The CUDA strategies.

- `ring`: TMA and wgmma, on the main loop that convolutions share. fused.py gives it other epilogues.
- `hopper`: the same in `T.wgmma_gemm`, with fewer choices of tile. TMA fetches its addend too.
- `mma`: tensor cores, on any card and for any size.
- `fma`: exact float32, which tensor cores do not have.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from .. import layouts
from ..epilogues import FusedOf, fused_template
from . import configs, ranges, ring_configs

# TileLang pipelines these kernels, guards their copies and places their barriers.
_PIPELINED = {
    "tl.disable_warp_specialized": True,
    "tl.disable_wgmma": True,
    "tl.disable_buffer_init_check": True,
    "arith.z3_rlimit": 1,
}
_template = partial(autotune.Template, device="cuda", space=space_file("matmul"), strided=True, scratch=["partials"])

_ring = partial(
    _template,
    name="ring",
    covers=ring_configs.covers,
    valid=ring_configs.valid,
    default=ranges.with_tma(ranges.shared(ring_configs.default, ranges.of_ring)),
    trust_default=True,
    guesses=ring_configs.guesses,
    pass_configs=PASS_CONFIGS["cuda"],
)

TEMPLATES = (
    _ring(f"{__name__}.ring:ring", layouts=layouts.for_tma),
    _template(
        f"{__name__}.hopper:hopper",
        covers=configs.hopper_covers,
        valid=configs.valid_if(configs.hopper_fits),
        default=ranges.with_tma(configs.hopper_default),
        layouts=layouts.for_tma,
        pass_configs=PASS_CONFIGS["cuda"],
    ),
    _template(
        f"{__name__}.mma:mma",
        covers=configs.mma_covers,
        valid=configs.valid_if(configs.mma_fits),
        default=ranges.shared(configs.mma_default, ranges.of_mma),
        layouts=layouts.for_vectors,
        pass_configs=_PIPELINED,
    ),
    _template(
        f"{__name__}.fma:fma",
        covers=configs.fma_covers,
        valid=configs.valid_if(configs.fma_fits),
        default=ranges.shared(configs.fma_default, ranges.of_fma),
        layouts=layouts.for_vectors,
        pass_configs=_PIPELINED,
    ),
)


def fused_templates(fused_of: FusedOf) -> list[autotune.Template]:
    # Care for float32's subnormal numbers would add a third to an activation's instructions.
    return [fused_template(fused_of, _ring(f"{__name__}.fused:ring", compile_flags=["--ftz=true"]), layouts.for_tma)]
