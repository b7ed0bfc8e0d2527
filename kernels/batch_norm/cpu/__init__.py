"""Batch norm on the CPU. The kernels are plain loops, which the C++ compiler vectorises.

    channel.py   vectorised along a channel's plane. Suits most shapes.
    columns.py   vectorised across channels. Suits channels-last, and planes of under 16 elements.
    generic.py   either of them with sizes given at run time, so that one build serves many shapes.

task.py has what they share, and configs.py says which configs are valid and which is the default.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts, supported
from . import configs

_template = partial(autotune.Template, device="cpu", layouts=layouts, pass_configs=PASS_CONFIGS["cpu"])
_SPACE = space_file("batch_norm")

TEMPLATES = (
    _template(
        f"{__name__}.generic:generic", generic=configs.generic_sizes, covers=supported, default=configs.generic_default
    ),
    _template(
        f"{__name__}.channel:channel",
        space=_SPACE,
        covers=supported,
        valid=configs.channel_valid,
        default=configs.channel_default,
        scratch=["coefficients"],
    ),
    _template(
        f"{__name__}.columns:columns",
        space=_SPACE,
        covers=configs.columns_covers,
        valid=configs.columns_valid,
        default=configs.columns_default,
    ),
)
