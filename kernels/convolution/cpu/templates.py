"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

import autotune

from ...passes import FIXED_GRID_PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from . import geometry


def _template(module: str, name: str, scratch: str) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{module}:{name}",
        device="cpu",
        space=space_file("convolution"),
        **{rule: getattr(geometry, f"{name}_{rule}") for rule in ("covers", "valid", "default")},
        layouts=layouts,
        scratch=[scratch],
        pass_configs=FIXED_GRID_PASS_CONFIGS["cpu"],
    )


FORWARD = INPUT_GRADIENT = (
    _template("planes", "planes", "filters"),
    _template("planes", "rows", "filters"),
    _template("pixels", "pixels", "filters"),
)
WEIGHT_GRADIENT = (_template("planes_weight", "planes", "partials"), _template("pixels", "pixels", "partials"))
