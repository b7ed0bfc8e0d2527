"""The CUDA strategies. All are bound by memory, so they differ in where a row stays between the passes.

    registers   in the registers of a part of a warp, or of some warps. Suits most widths.
    cluster     in the registers of a cluster of blocks, which exchange their sums through shared memory. Needs Hopper.
    online      nowhere: each pass reads it, and one finds both a maximum and a sum. Suits a loss, and long rows.
    columns     a thread takes a row, where rows are not contiguous, as along the channels of an image.

strategies.py has them, and the loop over the rows. teams.py divides the work, and configs.py chooses among the configs.
A row (row.py) is made of tile.py (a thread's vectors), merging.py (a team's sums) and sums.py (sums over all rows).
"""

from functools import partial

import autotune

from ...pieces.passes import PASS_CONFIGS
from ...pieces.spaces import space_file
from . import configs
from .configs import loses_untuned

__all__ = ["TEMPLATES", "loses_untuned"]

_template = partial(
    autotune.Template,
    device="cuda",
    space=space_file("rowwise"),
    covers=configs.along_rows,
    scratch=["partials", "losses", "weights"],
    pass_configs=PASS_CONFIGS["cuda"],
)
_STRATEGIES = f"{__name__}.strategies"

TEMPLATES = (
    _template(f"{_STRATEGIES}:registers", valid=configs.registers_valid, default=configs.registers_default),
    _template(f"{_STRATEGIES}:cluster", valid=configs.cluster_valid, default=configs.cluster_default),
    _template(f"{_STRATEGIES}:online", valid=configs.online_valid, default=configs.online_default),
    _template(
        f"{_STRATEGIES}:columns",
        covers=configs.across_rows,
        valid=configs.columns_valid,
        default=configs.columns_default,
    ),
)
