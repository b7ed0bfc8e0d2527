"""The CPU strategies. All compute in float32, in vectors of 16.

    planes.py    any problem; vectors run along the image
    rows.py      depthwise NCHW with tall kernels; likewise, but rows share the loads
    pixels.py    depthwise with channels last; vectors run across the channels

`planes` and `rows` work on bands of the image (bands.py), from padded copies (packing.py), into totals (totals.py).
"""

import platform
from functools import partial

import autotune

from ...pieces.passes import FIXED_GRID_PASS_CONFIGS
from ...pieces.spaces import space_file
from ..problem import layouts
from . import configs

_template = partial(
    autotune.Template,
    device="cpu",
    space=space_file("convolution"),
    layouts=layouts,
    pass_configs=FIXED_GRID_PASS_CONFIGS["cpu"],
    compile_flags=["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else [],
)
_planes = partial(
    _template, name="planes", covers=configs.planes_covers, valid=configs.planes_valid, default=configs.planes_default
)
_rows = partial(
    _template, name="rows", covers=configs.rows_covers, valid=configs.rows_valid, default=configs.rows_default
)
_pixels = partial(
    _template, name="pixels", covers=configs.pixels_covers, valid=configs.pixels_valid, default=configs.pixels_default
)

_CONVOLUTION = (
    _planes(f"{__name__}.planes:planes", scratch=["filters"]),
    _rows(f"{__name__}.rows:rows", scratch=["filters"]),
    _pixels(f"{__name__}.pixels:pixels", scratch=["filters"]),
)
_WEIGHT_GRADIENT = (
    _planes(f"{__name__}.planes:weight_gradient", scratch=["partials"]),
    _pixels(f"{__name__}.pixels:weight_gradient", scratch=["partials"]),
)
TEMPLATES = {"forward": _CONVOLUTION, "input": _CONVOLUTION, "weight": _WEIGHT_GRADIENT}
