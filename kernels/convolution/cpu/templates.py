"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

from functools import partial

import autotune

from ...passes import PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from . import geometry

_template = partial(
    autotune.Template,
    device="cpu",
    space=space_file("convolution"),
    layouts=layouts,
    pass_configs={**PASS_CONFIGS["cpu"], "tl.cpu_parallel_min_trip": 2},  # or it warns of serial steps
)


def _strategies(planes: str, scratch: str) -> tuple[autotune.Template, ...]:
    return (
        _template(
            f"{__package__}.{planes}:planes",
            covers=geometry.planes_covers,
            valid=geometry.planes_valid,
            default=geometry.planes_default,
            scratch=[scratch],
        ),
        _template(
            f"{__package__}.pixels:pixels",
            covers=geometry.pixels_covers,
            valid=geometry.pixels_valid,
            default=geometry.pixels_default,
            scratch=[scratch],
        ),
    )


FORWARD = INPUT_GRADIENT = _strategies("planes", "filters")
WEIGHT_GRADIENT = _strategies("planes_weight", "partials")
