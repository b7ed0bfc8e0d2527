"""The convolution's strategies `im2col` and `folded`, with a batch norm in their epilogue.

kernels.py      the launches of both
tally.py        in training, the epilogue's sums
channels.py     the launches that turn a channel's statistics into coefficients
normalise.py    in training, the pass that applies those
"""

from functools import partial

import autotune

from ....pieces.passes import PASS_CONFIGS
from ....pieces.spaces import space_file
from ..problem import layouts
from .configs import FOLDED, IM2COL, im2col_layouts

_template = partial(
    autotune.Template, device="cuda", space=space_file("convolution"), pass_configs=PASS_CONFIGS["cuda"]
)
_SCRATCH = ("partials", "moments", "centres", "scales", "shifts")

TEMPLATES = (
    _template(
        f"{__name__}.kernels:im2col",
        covers=IM2COL.covers,
        valid=IM2COL.valid,
        default=IM2COL.default,
        trust_default=True,
        guesses=IM2COL.guesses,
        layouts=im2col_layouts,
        scratch=_SCRATCH,
    ),
    _template(
        f"{__name__}.kernels:folded",
        covers=FOLDED.covers,
        valid=FOLDED.valid,
        default=FOLDED.default,
        trust_default=True,
        guesses=FOLDED.guesses,
        layouts=layouts,
        scratch=[*_SCRATCH, "images", "filters", "not_finite"],
        zeroed=["not_finite"],
    ),
)
