"""The CPU strategies.

- `pieces`: every op, axis and layout.
- `generic`: the same for any size, on one thread, once too many kernels have been built.
"""

from functools import partial

import autotune

from ...pieces.passes import FIXED_GRID_PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts, supported
from . import configs


def _templates(raises: dict[str, Exception]) -> tuple[autotune.Template, ...]:
    template = partial(
        autotune.Template,
        device="cpu",
        covers=supported,
        layouts=layouts,
        scratch=["partials"],
        raises=raises,
        pass_configs=FIXED_GRID_PASS_CONFIGS["cpu"],
    )
    space = space_file("fake_quantize")
    return (
        template(f"{__name__}.pieces:pieces", space=space, valid=configs.valid, default=configs.default),
        template(f"{__name__}.generic:generic", generic=configs.generic_sizes),
    )


TEMPLATES = _templates({})
CHECKING_ZERO_POINTS = _templates(
    {"bad_zero_point": autotune.ArgumentError("each zero_point must be between quant_min and quant_max")}
)
