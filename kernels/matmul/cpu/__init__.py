"""The CPU strategies.

- `dots`: for a few rows or columns, if both operands lie along the depth, as a linear layer's do.
- `blocked`: for everything else.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from .. import layouts
from . import configs

_template = partial(
    autotune.Template,
    device="cpu",
    space=space_file("matmul"),
    strided=True,
    layouts=layouts.on_cpu,
    scratch=["partials"],
    pass_configs=PASS_CONFIGS["cpu"],
)

TEMPLATES = (
    _template(
        f"{__name__}.dots:dots", covers=configs.dots_covers, valid=configs.dots_valid, default=configs.dots_default
    ),
    _template(
        f"{__name__}.blocked:blocked",
        covers=configs.blocked_covers,
        valid=configs.blocked_valid,
        default=configs.blocked_default,
    ),
)
