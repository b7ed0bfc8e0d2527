"""The CUDA strategies.

- `flat`: the forward ops, and the backward op of the fixed ones. They sum nothing.
- `planes`: the learnable backward ops, where a channel's elements lie together, as in NCHW.
- `columns`: the same, where they lie apart, as in channels-last.
- `generic`: any of these for any size, once too many kernels have been built.
"""

from functools import partial

import autotune

from ...pieces.passes import FIXED_GRID_PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts, run_time_sizes, supported
from . import configs

_template = partial(autotune.Template, device="cuda", layouts=layouts, pass_configs=FIXED_GRID_PASS_CONFIGS["cuda"])
_searched = partial(_template, space=space_file("fake_quantize"))
_summing = partial(_searched, valid=configs.sums_valid, default=configs.sums_default, scratch=["partials"])
_generic = partial(_template, name="generic", covers=supported)

ELEMENTWISE = (
    _searched(f"{__name__}.flat:flat", covers=supported, valid=configs.flat_valid, default=configs.flat_default),
    _generic(f"{__name__}.generic:elementwise", default=configs.generic_flat_default, generic=run_time_sizes),
)
REDUCING = (
    _summing(f"{__name__}.planes:planes", covers=configs.planes_covers),
    _summing(f"{__name__}.columns:columns", covers=configs.columns_covers),
    _generic(
        f"{__name__}.generic:reducing",
        default=configs.generic_sums_default,
        generic=configs.generic_sums_sizes,
        scratch=["partials"],
    ),
)
