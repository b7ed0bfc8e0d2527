"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

from types import ModuleType
from typing import Any

import autotune

from ...passes import PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from . import gather_geometry, halo_geometry, halo_sums_geometry, tiles


def _template(name: str, geometry: ModuleType, **options: Any) -> autotune.Template:
    rules = {"valid": geometry.valid, "default": geometry.default}
    shared: dict[str, Any] = {
        "space": space_file("convolution"),
        "layouts": layouts,
        "pass_configs": PASS_CONFIGS["cuda"],
    }
    return autotune.Template(f"{__package__}.{name}:{name}", device="cuda", **rules, **shared, **options)


_GATHER = _template("gather", gather_geometry, covers=gather_geometry.covers, scratch=["partials"])
_HALO = _template("halo", halo_geometry, covers=tiles.covers)
_HALO_SUMS = _template("halo_sums", halo_sums_geometry, covers=tiles.covers, scratch=["partials"])

FORWARD = INPUT_GRADIENT = (_HALO, _GATHER)
WEIGHT_GRADIENT = (_HALO_SUMS, _GATHER)
