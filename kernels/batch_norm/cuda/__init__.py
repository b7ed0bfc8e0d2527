"""Batch norm on CUDA. It is bound by memory, so strategies differ in how they load a channel and where they keep it.

    channel.py   a block takes one channel, or a share of it. Suits most shapes; read it first.
    columns.py   a block takes adjacent channels. Suits channels-last, (N, C), and planes such as 7x7.
    grid.py      a team of blocks keeps a channel in registers. Suits channels too large for one block.
    flat.py      one pass over the tensor, for inference. The shortest.
    generic.py   `channel` or `columns` with sizes given at run time, so that one build serves many shapes.

They are made of tile.py (a thread's vectors), sums.py (a channel's sums) and shares.py (blocks that share a channel).
blocks.py divides the work among blocks, and configs.py says which configs are valid and which is the default.
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts
from . import configs, generic_configs

_template = partial(autotune.Template, device="cuda", layouts=layouts, pass_configs=PASS_CONFIGS["cuda"])
_SPACE = space_file("batch_norm")

# An untuned call takes the first template that has a default for it. A kernel is named by a string, so that TileLang is
# imported only when there is something to build.
TEMPLATES = (
    _template(
        f"{__name__}.flat:flat",
        space=_SPACE,
        covers=configs.flat_covers,
        valid=configs.flat_valid,
        default=configs.flat_default,
    ),
    _template(
        f"{__name__}.channel:channel",
        space=_SPACE,
        covers=configs.channel_covers,
        valid=configs.channel_valid,
        default=configs.channel_default,
        scratch=["partials"],
    ),
    _template(
        f"{__name__}.columns:columns",
        space=_SPACE,
        covers=configs.columns_covers,
        valid=configs.columns_valid,
        default=configs.columns_default,
        scratch=["partials"],
    ),
    _template(
        f"{__name__}.grid:grid",
        space=_SPACE,
        covers=configs.grid_covers,
        valid=configs.grid_valid,
        default=configs.grid_default,
        scratch=["mailbox"],
    ),
    _template(
        f"{__name__}.generic:generic",
        generic=generic_configs.sizes,
        covers=generic_configs.covers,
        default=generic_configs.default,
        scratch=["partials"],
    ),
)
