"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

from typing import Any

import autotune

from ...passes import PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from .configs import default, valid
from .stencil import covers


def _template(name: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{name}:{name}",
        name=f"depthwise_{name}",
        device="cuda",
        covers=covers,
        layouts=layouts,
        pass_configs=PASS_CONFIGS["cuda"],
        **options,
    )


def _strategies(**options: Any) -> tuple[autotune.Template, ...]:
    return (
        _template("window", space=space_file("convolution"), valid=valid, default=default, **options),
        _template("direct", space={}, default={}, **options),
    )


FORWARD = INPUT_GRADIENT = _strategies()
WEIGHT_GRADIENT = _strategies(scratch=["partials"])
