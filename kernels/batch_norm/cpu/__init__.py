"""Batch norm on the CPU. The kernels are plain loops, which the C++ compiler vectorises.

    channel.py   vectorised along a channel's plane. Suits most shapes.
    rows.py      vectorised across channels, with threads that share the samples. Suits channels-last and short planes.
    columns.py   likewise, with threads that share the channels. Suits few samples.
    generic.py   `channel` or `columns` with sizes given at run time, so that one build serves many shapes.

task.py and runs.py have what they share, and geometry.py cuts a workload into runs. configs.py says which configs are
valid and which is the default.
"""

from functools import partial

import autotune

from ...pieces.passes import FIXED_GRID_PASS_CONFIGS, PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts, supported
from . import configs

_template = partial(autotune.Template, device="cpu", layouts=layouts, pass_configs=FIXED_GRID_PASS_CONFIGS["cpu"])
_SPACE = space_file("batch_norm")

TEMPLATES = (
    _template(
        f"{__name__}.generic:generic",
        generic=configs.generic_sizes,
        covers=supported,
        default=configs.generic_default,
        pass_configs=PASS_CONFIGS["cpu"],
    ),
    _template(
        f"{__name__}.channel:channel",
        space=_SPACE,
        covers=supported,
        valid=configs.channel_valid,
        default=configs.channel_default,
        scratch=["coefficients"],
        pass_configs=PASS_CONFIGS["cpu"],
    ),
    _template(
        f"{__name__}.rows:rows",
        space=_SPACE,
        covers=configs.rows_covers,
        valid=configs.rows_valid,
        default=configs.rows_default,
        scratch=["table", "partials"],
    ),
    _template(
        f"{__name__}.columns:columns",
        space=_SPACE,
        covers=configs.columns_covers,
        valid=configs.columns_valid,
        default=configs.columns_default,
    ),
)
