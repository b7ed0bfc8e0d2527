"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

from typing import Any

import autotune

from ...passes import PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from . import configs
from .stencil import covers


def _template(name: str, **options: Any) -> autotune.Template:
    return autotune.Template(
        f"{__package__}.{name}:{name}",
        name=f"depthwise_{name}",
        device="cuda",
        space=space_file("depthwise"),
        covers=covers,
        layouts=layouts,
        pass_configs=PASS_CONFIGS["cuda"],
        **options,
    )


def _strategies(**options: Any) -> tuple[autotune.Template, ...]:
    return (
        _template("window", valid=configs.window_valid, default=configs.window_default, **options),
        _template("direct", valid=configs.direct_valid, default={"threads": 256}, **options),
    )


FORWARD = INPUT_GRADIENT = _strategies()
WEIGHT_GRADIENT = _strategies(scratch=["partials"])
