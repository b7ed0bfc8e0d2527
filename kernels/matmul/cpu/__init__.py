"""The CPU strategies.

- `dots`: for a few rows or columns, if both operands lie along the depth, as a linear layer's do.
- `blocked`: for everything else.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from .. import layouts
from ..epilogues import FusedOf, fused_template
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


def fused_templates(fused_of: FusedOf) -> list[autotune.Template]:
    plain = _template(
        f"{__name__}.fused:blocked",
        scratch=(),
        covers=configs.fused_covers,
        valid=configs.fused_valid,
        default=configs.fused_default,
    )
    return [fused_template(fused_of, plain, layouts.on_cpu)]
