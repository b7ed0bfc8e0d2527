"""The strategies of each direction. Kernels are named, so TileLang is not imported."""

from typing import Any

import autotune

from ...passes import PASS_CONFIGS
from ...spaces import space_file
from ..problem import layouts
from . import gather_geometry as gather
from . import halo_geometry as halo


def _template(name: str, **options: Any) -> autotune.Template:
    shared: dict[str, Any] = {"space": space_file("dense"), "layouts": layouts, "pass_configs": PASS_CONFIGS["cuda"]}
    return autotune.Template(f"{__package__}.{name}:{name}", device="cuda", **shared, **options)


_GATHER = _template("gather", covers=gather.covers, valid=gather.valid, default=gather.default, scratch=["partials"])
_HALO = _template("halo", covers=halo.covers, valid=halo.valid, default=halo.default)
_HALO_SUMS = _template(
    "halo_sums", covers=halo.covers, valid=halo.sums_valid, default=halo.sums_default, scratch=["partials"]
)

FORWARD = INPUT_GRADIENT = (_HALO, _GATHER)
WEIGHT_GRADIENT = (_HALO_SUMS, _GATHER)
